"""Arrays in shared memory. Unlike registers, a thread can index them as it runs."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from jaxdeform._mosaic import ptx
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._shapes.indexing import cdiv

_ALIGNMENT = 1024  # bytes, to which Mosaic rounds up each array
_BARRIER_BYTES = 8


def array(count: int, dtype: DTypeLike, width: int | None = None) -> Any:
    """The type of a block's `count` numbers, or vectors, for a kernel's `scratch`."""
    return plgpu.SMEM((count, width) if width else (count,), dtype)


def size(scratch: Sequence[Any], copies: int = 1) -> int:
    """The bytes that Mosaic takes for a kernel's `scratch`, with so many `copies` of each array."""

    def of(item: Any) -> int:
        if isinstance(item, plgpu.Barrier):
            return _BARRIER_BYTES * int(np.prod(item.num_barriers))
        if isinstance(item, plgpu.RefUnion):
            return max(map(of, item.refs))
        if isinstance(item, Sequence):
            return size(item, copies)
        exact = copies * math.prod(item.shape) * jnp.dtype(item.dtype).itemsize
        return cdiv(exact, _ALIGNMENT) * _ALIGNMENT

    return sum(map(of, scratch))


def blocks_that_fit(scratch: Sequence[Any], capacity: int, most: int) -> int:
    """How many copies of a kernel's `scratch`, up to `most`, fit in so many bytes."""
    return sum(size(scratch, copies) <= capacity for copies in range(1, most + 1))


def load(ref: Ref, index: Array, where: Array, offset: int = 0, width: int | None = None) -> Array:
    """jnp.where(where, ref[index + offset], 0). The `offset` is folded into the instruction.

    With a `width`, an array of numbers is taken as one of vectors, of at most 16 bytes.
    """
    width = width or next(iter(ref.shape[1:]), None)

    def emit(memory: ir.Value, index: ir.Value, where: ir.Value) -> ir.Value:
        words = []
        for access in _accesses(memory, index, offset, width):
            n = access.words
            clear = " ".join(f"mov.b{access.bits} ${k}, 0;" for k in range(n))
            words += ptx.asm(
                f"{clear} @${n + 1} ld.shared{access.suffix} {access.placeholders(0)}, [${n}];",
                results=[ptx.integer(access.bits)] * n,
                operands=[ptx.shared_address(access.address), *ptx.elements(where)],
                side_effects=True,
            )
        return vector.bitcast(_register(memory, width), ptx.to_register(words))

    return ptx.per_thread(emit, (ptx.Input(ref), index, where), ref.dtype, width)


def store(ref: Ref, index: Array, values: Array, where: Array, offset: int = 0) -> None:
    """ref[index + offset] = values, in the threads `where`. They may be a `load`'s vectors."""

    def emit(memory: ir.Value, index: ir.Value, where: ir.Value, register: ir.Value) -> None:
        for access in _accesses(memory, index, offset, *values.shape[1:]):
            ptx.run(
                f"@$1 st.shared{access.suffix} [$0], {access.placeholders(2)};",
                *(ptx.shared_address(access.address), *ptx.elements(where)),
                *access.words_of(register),
            )

    ptx.per_thread(emit, (ptx.Output(ref), index, where, values.astype(ref.dtype)))


def start_copy(ref: Ref, index: Array, source: Ref, there: Array, where: Array) -> None:
    """ref[index] = source.reshape(-1, width)[there], in the background, for 16-byte vectors."""

    def emit(
        memory: ir.Value, index: ir.Value, source: ir.Value, there: ir.Value, where: ir.Value
    ) -> None:
        (write,), (read,) = (
            _accesses(memory, index, 0),
            ptx.Access.all(source, there, 0, _register(memory)),
        )
        operands = ptx.shared_address(write.address), read.address, *ptx.elements(where)
        ptx.run("@$2 cp.async.cg.shared.global [$0], [$1], 16;", *operands)

    ptx.per_thread(emit, (ptx.Output(ref), index, ptx.Input(source), there, where))


def finish_copies() -> None:
    """Waits for this thread's copies."""
    ptx.per_thread(lambda: ptx.run("cp.async.wait_all;"), ())


def block_barrier() -> None:
    """`barrier`, for all the warpgroups of a block."""
    ptx.per_thread(lambda: ptx.run("bar.sync 0;"), ())


def barrier() -> None:
    """Waits for the warpgroup, whose accesses before this then come before those after it."""

    def emit() -> None:
        warpgroup = arith.divui(mgpu.thread_idx(), mgpu.c(WARPGROUP, ptx.integer(32)))
        number = arith.addi(warpgroup, mgpu.c(1, warpgroup.type))  # 0 is for all warpgroups
        ptx.run(f"bar.sync $0, {WARPGROUP};", number)

    ptx.per_thread(emit, ())


def _register(memory: ir.Value, width: int | None = None) -> ir.Type:
    array = ir.MemRefType(memory.type)
    return ir.VectorType.get((width or math.prod(array.shape[1:]),), array.element_type)


def _accesses(
    memory: ir.Value, index: ir.Value, offset: int, width: int | None = None
) -> list[ptx.Access]:
    """Vectors lie piece by piece, so that neighbouring threads meet different banks."""
    pitch = ir.MemRefType(memory.type).shape[0]
    return ptx.Access.all(memory, index, offset, _register(memory, width), pitch)
