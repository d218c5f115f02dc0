"""Exchanges between the lanes of a warp, all of which must take part."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from jaxdeform._mosaic import ptx, registers, target
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._shapes.indexing import Index, split_index

IN_A_WARPGROUP = WARPGROUP // WARP

_HALVINGS = "".join(
    f"shfl.sync.bfly.b32 other, $0, {1 << bit}, 31, 0xffffffff; max.s32 $0, $0, other; "
    for bit in range(WARP.bit_length() - 1)
)
# The lanes agree already. This tells ptxas so, which then expects a loop not to diverge.
_FROM_THE_FIRST = "shfl.sync.idx.b32 $0, $0, 0, 31, 0xffffffff;"
_MAX_BY_SHUFFLES = f"{{ .reg .b32 other; mov.b32 $0, $1; {_HALVINGS}{_FROM_THE_FIRST} }}"


def index(warpgroup: Index = 0) -> Array:
    """This warp's number, counting from the start of a warpgroup so many before its own."""
    return warpgroup * IN_A_WARPGROUP + split_index(registers.thread_index(), WARP)[0]


def lane() -> Array:
    """This thread's place in its warp."""
    return registers.thread_index() & (WARP - 1)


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
    if target.is_before_ampere():
        return _reduce(_MAX_BY_SHUFFLES, counts)
    return _reduce("redux.sync.max.s32 $0, $1, 0xffffffff;", counts)


def anywhere(condition: Array) -> Array:
    """`reduce_max` of a condition, as 0 or 1, in one instruction on every card."""
    code = "{ .reg .pred any; vote.sync.any.pred any, $1, 0xffffffff; selp.b32 $0, 1, 0, any; }"
    return _reduce(code, condition)


def iterations(counts: Array, step: Index) -> Array:
    """`reduce_max`, for a loop that takes `step` of each lane's count at a time."""
    return reduce_max(split_index(jnp.maximum(counts, 0) + (step - 1), step)[0])


def ballot(condition: Array) -> Array:
    """The lanes where `condition` holds, as the bits of an int32."""
    return _exchange("vote.sync.ballot.b32 $0, $1, 0xffffffff;", condition)


def match(key: Array) -> Array:
    """The lanes whose key is this one's, as the bits of an int32."""
    return _exchange("match.any.sync.b32 $0, $1, 0xffffffff;", key)


def sync() -> None:
    """Orders the lanes' accesses to memory before this, and those after it."""
    ptx.per_thread(lambda: ptx.run("bar.warp.sync 0xffffffff;"), ())


def count_before(lanes: Array) -> Array:
    """How many of a `ballot`'s lanes come before this one."""
    return registers.popcount(lanes & ((1 << lane()) - 1))


def first_of(lanes: Array) -> Array:
    """The first of a `ballot`'s lanes."""
    return registers.popcount(~lanes & (lanes - 1))


def running_sum(counts: Array) -> Array:
    """counts.reshape(-1, 32).cumsum(1).ravel()"""
    steps = "".join(
        f"shfl.sync.up.b32 other|exists, $0, {1 << bit}, 0, 0xffffffff; "
        "@exists add.s32 $0, $0, other; "
        for bit in range(WARP.bit_length() - 1)
    )
    return _exchange(f"{{ .reg .pred exists; .reg .b32 other; mov.b32 $0, $1; {steps}}}", counts)


def prefix_sum(counts: Array) -> tuple[Array, Array]:
    """The sum over the lanes before this one, and over all of them."""
    sums = running_sum(counts)
    return sums - counts, shuffle(sums, WARP - 1)


def _reduce(code: str, values: Array) -> Array:
    @plgpu.inline_mgpu(
        arg_types=(ptx.thread_layout(values.shape),),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=ptx.SCALAR),
    )
    def reduce(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        operands = ptx.elements(values.registers.item())
        (result,) = ptx.asm(code, results=[ptx.integer(32)], operands=operands, side_effects=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return reduce(values)


def _exchange(code: str, value: Array) -> Array:
    def emit(register: ir.Value) -> ir.Value:
        operands = ptx.elements(register)
        word = ptx.asm(code, results=[ptx.integer(32)], operands=operands, side_effects=True)
        return ptx.to_register(word)

    return ptx.per_thread(emit, (value,), jnp.int32)


def _shuffle(mode: str, values: Array, source: Index, lanes: int) -> Array:
    # PTX takes the width as a mask of the lane bits that stay, above the last lane's number.
    clamp = (WARP - lanes) << 8 | (WARP - 1)

    def emit(register: ir.Value, source: ir.Value) -> ir.Value:
        source = ptx.elements(source)[0] if isinstance(source.type, ir.VectorType) else source
        code, words = f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp}, 0xffffffff;", []
        for word in ptx.words(register, 32):
            words += ptx.asm(code, results=[word.type], operands=[word, source], side_effects=True)
        return vector.bitcast(register.type, ptx.to_register(words))

    width = values.shape[1] if values.ndim == 2 else None
    return ptx.per_thread(emit, (values, jnp.asarray(source, jnp.int32)), values.dtype, width)
