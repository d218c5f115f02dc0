"""Hopper's matrix products, on tiles of 64 rows that threads build and take apart in registers.

A quad, four neighbouring lanes, holds two rows of a tile. In `wgmma`'s layout a thread has two
columns of every eight, but memory gives it eight channels side by side. Rather than move numbers
between lanes, the matrix on the other side of the product is reordered to match: `interleave`.

A tile is a list of `(128, 8)` fragments. Fragment `2 * h + r` is the thread's row `r`, and its
vector of the `h`-th 32 columns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdeform._mosaic import ptx, registers
from jaxdeform._mosaic.memory import Ref
from jaxdeform._shapes.indexing import Index

TILE = 64  # the rows of a product, and the 16-bit numbers in a 128-byte swizzle
MAX_COLUMNS = 256  # of an accumulator
WIDTH = 8  # 16-bit numbers in a vector
QUAD = 4
_FRAGMENT = ptx.WARPGROUP, WIDTH


def row(r: Index) -> Array:
    """Which row of the tile is this thread's row `r`. A warp has 16 rows, and 8 quads."""
    return (registers.thread_index() >> 5) * 16 + r * 8 + ((registers.thread_index() >> 2) & 7)


def vector(h: Index) -> Array:
    """Which vector of a row is this thread's `h`-th."""
    return h * QUAD + (registers.thread_index() & (QUAD - 1))


def interleaved(index: Array) -> Array:
    """The column of a tile that holds a channel, and also the channel that a column holds.

    It swaps the two bits that pick a lane of the quad with the two that pick a pair of its vector.
    """
    return (index & ~0b11110) | ((index & 0b110) << 2) | ((index & 0b11000) >> 2)


def interleave(array: Array, axis: int) -> Array:
    """Outside a kernel, from the order of channels to that of a tile's columns."""
    # XLA takes several times as long over the same thing as a transposition.
    return jnp.take(array, interleaved(jnp.arange(array.shape[axis])), axis, mode="clip")


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that the tensor cores can read."""
    swizzled = plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=swizzled)


def join(fragments: Sequence[Array]) -> Array:
    """interleave(tile, 1), where tile.reshape(64, -1, 8)[row(r), vector(h)] = fragments[2h + r]"""
    shape, dtype, layout = (TILE, 16 * len(fragments)), fragments[0].dtype, plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=[ptx.thread_layout(_FRAGMENT)] * len(fragments),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout=layout),
    )
    def inline(_: Any, *fragments: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        numbers = [ptx.elements(fragment.registers.item()) for fragment in fragments]
        pairs = [numbers[k][i : i + 2] for k, i in _register_order(len(fragments))]
        return ptx.fragmented(list(map(ptx.to_register, pairs)), shape, dtype, layout)

    return inline(*fragments)


def split(tile: Array) -> list[Array]:
    """The inverse of `join`."""
    count, dtype, layout = tile.shape[1] // 16, tile.dtype, ptx.thread_layout(_FRAGMENT)

    @plgpu.inline_mgpu(
        arg_types=[plgpu.Layout.WGMMA],
        return_type=[plgpu.ShapeDtypeStruct(_FRAGMENT, dtype, layout=layout)] * count,
    )
    def inline(_: Any, tile: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        fragments: list[list[Any]] = [[] for _ in range(count)]
        for (k, _), pair in zip(_register_order(count), tile.registers.flat, strict=True):
            fragments[k] += ptx.elements(pair)
        return [ptx.fragmented([ptx.to_register(f)], _FRAGMENT, dtype, layout) for f in fragments]

    return inline(tile)


def with_accumulator(columns: int, body: Callable[[Ref], Any]) -> Any:
    """body(jax.new_ref(jnp.zeros((64, columns)))). Reading the ref waits for every product."""
    return pl.run_scoped(body, plgpu.ACC((TILE, columns), jnp.float32))


def multiply(accumulator: Ref, a: Array | Ref, b: Ref, transpose: str = "") -> None:
    """accumulator[...] += a @ b, in the background. `transpose` may name "a" or "b"."""
    a = a.transpose((1, 0)) if transpose == "a" else a
    b = b.transpose((1, 0)) if transpose == "b" else b
    plgpu.wgmma(accumulator, a, b)


def _register_order(count: int) -> list[tuple[int, int]]:
    """For each of `wgmma`'s registers, its fragment and where its pair starts in that."""
    return [(2 * h + r, i) for h in range(count // 2) for i in range(0, WIDTH, 2) for r in (0, 1)]
