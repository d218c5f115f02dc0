"""Exchanges between the lanes of a warp, all of which must take part."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from jaxdeform._mosaic import ptx
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._shapes.indexing import Index


def shuffle(values: Array, lane: Index, lanes: int = WARP) -> Array:
    """values[thread_index() // lanes * lanes + lane], for a power of two `lanes`, up to a warp.

    Each thread may name its own `lane`.
    """
    return _shuffle("idx", values, lane, lanes)


def shuffle_xor(values: Array, bits: int) -> Array:
    """values[thread_index() ^ bits], within a warp."""
    return _shuffle("bfly", values, bits, WARP)


def reduce_max(counts: Array) -> Array:
    """counts.max(), as the bound of a loop whose extra iterations do nothing, and has no barrier.

    Each warp gets the maximum of its own lanes, and so leaves the loop as soon as it can.
    """

    @plgpu.inline_mgpu(
        arg_types=(ptx.thread_layout(counts.shape),),
        return_type=plgpu.ShapeDtypeStruct((), counts.dtype, layout=ptx.SCALAR),
    )
    def reduce(_: Any, counts: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (largest,) = ptx.asm(
            "redux.sync.max.s32 $0, $1, 0xffffffff;",
            results=[ptx.integer(32)],
            operands=ptx.elements(counts.registers.item()),
            side_effects=True,
        )
        return mgpu.FragmentedArray.splat(largest, (), is_signed=True)

    return reduce(counts)


def _shuffle(mode: str, values: Array, source: Index, lanes: int) -> Array:
    # PTX takes the width as a mask of the lane bits that stay, above the last lane's number.
    clamp = (WARP - lanes) << 8 | (WARP - 1)

    def emit(register: ir.Value, source: ir.Value) -> ir.Value:
        source = ptx.elements(source)[0] if isinstance(source.type, ir.VectorType) else source
        word = ptx.asm(
            f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp}, 0xffffffff;",
            results=[ptx.integer(32)],
            operands=[*ptx.words(register, 32), source],
            side_effects=True,
        )
        return vector.bitcast(register.type, ptx.to_register(word))

    width = values.shape[1] if values.ndim == 2 else None
    return ptx.per_thread(emit, (values, jnp.asarray(source, jnp.int32)), values.dtype, width)
