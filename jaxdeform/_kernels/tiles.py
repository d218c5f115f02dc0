"""Hopper's matrix products, on tiles of 64 rows that lanes make and take apart in registers.

A quad, four neighbouring lanes, holds two rows of a tile. In `wgmma`'s layout a lane has two
columns of every eight, but memory gives it eight channels side by side. Rather than move numbers
between lanes, the matrix on the other side of the product is reordered to match: `interleave`.

A tile is a list of `(128, 8)` slots. Slot `2 * h + r` is the lane's row `r`, and its vector of the
`h`-th 32 columns.

As in `lanes`, tests swap in the meanings that the first lines of the docstrings give.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdeform._kernels import lanes, ptx
from jaxdeform._kernels.lanes import Ref
from jaxdeform._shapes.indexing import Index

SIZE = 64
WIDTH = 8
_SLOT = lanes.WARPGROUP, WIDTH


def row(r: Index) -> Array:
    """Which row of the tile is this lane's row `r`."""
    return (lanes.iota() >> 5) * 16 + r * 8 + ((lanes.iota() >> 2) & 7)


def vector(h: Index) -> Array:
    """Which vector of a row is this lane's `h`-th."""
    return h * 4 + (lanes.iota() & 3)


def interleaved(index: Array) -> Array:
    """The column of a tile that holds a channel, and also the channel that a column holds."""
    return (index & ~0b11110) | ((index & 0b110) << 2) | ((index & 0b11000) >> 2)


def interleave(array: Array, axis: int) -> Array:
    """Outside a kernel, from the order of channels to that of a tile's columns."""
    # XLA takes several times as long over the same thing as a transposition.
    return jnp.take(array, interleaved(jnp.arange(array.shape[axis])), axis, mode="clip")


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that the tensor cores can read."""
    swizzled = plgpu.TilingTransform((8, SIZE)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=swizzled)


def join(slots: Sequence[Array]) -> Array:
    """interleave(tile, 1), where tile.reshape(64, -1, 8)[row(r), vector(h)] = slots[2 * h + r]"""
    shape, dtype, layout = (SIZE, 16 * len(slots)), slots[0].dtype, plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=[ptx.lane_layout(_SLOT)] * len(slots),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout=layout),
    )
    def inline(_: Any, *slots: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        numbers = [ptx.elements(slot.registers.item()) for slot in slots]
        pairs = [numbers[slot][i : i + 2] for slot, i in _register_order(len(slots))]
        return ptx.fragments(list(map(ptx.to_register, pairs)), shape, dtype, layout)

    return inline(*slots)


def split(tile: Array) -> list[Array]:
    """The inverse of `join`."""
    count, layout = tile.shape[1] // 16, ptx.lane_layout(_SLOT)

    @plgpu.inline_mgpu(
        arg_types=[plgpu.Layout.WGMMA],
        return_type=[plgpu.ShapeDtypeStruct(_SLOT, tile.dtype, layout=layout)] * count,
    )
    def inline(_: Any, fragments: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        slots: list[list[Any]] = [[] for _ in range(count)]
        for (slot, _), pair in zip(_register_order(count), fragments.registers.flat, strict=True):
            slots[slot] += ptx.elements(pair)
        return [ptx.fragments([ptx.to_register(s)], _SLOT, tile.dtype, layout) for s in slots]

    return inline(tile)


def with_accumulator(columns: int, body: Callable[[Ref], Any]) -> Any:
    """body(jax.new_ref(jnp.zeros((64, columns)))). Reading the ref waits for every product."""
    return pl.run_scoped(body, plgpu.ACC((SIZE, columns), jnp.float32))


def multiply(accumulator: Ref, a: Array | Ref, b: Ref, transpose: str = "") -> None:
    """accumulator[...] += a @ b, in the background. `transpose` may name "a" or "b"."""
    a = a.transpose((1, 0)) if transpose == "a" else a
    b = b.transpose((1, 0)) if transpose == "b" else b
    plgpu.wgmma(accumulator, a, b)


def _register_order(slots: int) -> list[tuple[int, int]]:
    """For each of `wgmma`'s registers, its slot and where its pair starts in that."""
    return [(2 * h + r, i) for h in range(slots // 2) for i in range(0, WIDTH, 2) for r in (0, 1)]
