"""Loads, stores and atomics in global memory, at an index of each thread's own.

An array is addressed flat, in units of a thread's vector, so that its alignment is known. A
negative index is masked: it loads zeros and stores nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from jaxdeform._mosaic import ptx, registers

Ref = Any

_MASKED = -(2**31)  # stays negative when any valid index is added to it


def masked(index: Array, valid: Array) -> Array:
    """`index`, made negative where it is not `valid`."""
    return jnp.where(valid, index, _MASKED)


def vector_width(dtype: DTypeLike, *counts: int) -> int:
    """The most numbers that one access can move without straddling rows of any of these counts."""
    return math.gcd(ptx.VECTOR_BYTES // jnp.dtype(dtype).itemsize, *counts)


def load(
    ref: Ref,
    index: Array,
    width: int | None = None,
    *,
    offset: int | Array = 0,
    where: Array | None = None,
    prefetch: bool = True,
) -> Array:
    """jnp.where(where, ref.reshape(-1, width)[index + offset], 0), or a number if no width.

    `where` defaults to `index >= 0`. An `offset` is folded into the instruction, or else into a
    pointer that loads with the same one share.
    With `prefetch`, a miss in the L2 cache fetches the whole 128-byte line, for other threads.
    """
    instruction = "ld.global.nc" + ".L2::128B" * prefetch

    def emit(ref: ir.Value, index: ir.Value, where: ir.Value, offset: Any = offset) -> ir.Value:
        register = ir.VectorType.get((width or 1,), ir.MemRefType(ref.type).element_type)
        words = []
        for access in ptx.Access.all(ref, index, offset, register):
            n = access.words
            clear = " ".join(f"mov.b{access.bits} ${k}, 0;" for k in range(n))
            words += ptx.asm(
                f"{clear} @${n + 1} {instruction}{access.suffix} {access.placeholders(0)}, [${n}];",
                results=[ptx.integer(access.bits)] * n,
                operands=[access.address, *ptx.elements(where)],
            )
        return vector.bitcast(register, ptx.to_register(words))

    where = index >= 0 if where is None else where
    varying = [offset] * isinstance(offset, Array)
    return ptx.per_thread(emit, (ptx.Input(ref), index, where, *varying), ref.dtype, width)


def store(
    ref: Ref,
    index: Array,
    values: Array,
    *,
    offset: int = 0,
    where: Array | None = None,
    streaming: bool = False,
) -> None:
    """ref.reshape(-1, width)[index + offset] = values, in the threads `where`, as for `load`.

    The caches give up `streaming` values first, and so keep what the kernel is still reading.
    """
    where = index >= 0 if where is None else where
    _write("st.global" + ".cs" * streaming, ref, index, offset, where, values.astype(ref.dtype))


def prefetch(ref: Ref, index: Array, width: int) -> None:
    """Starts to bring the line with a `load`'s vector into the L2 cache."""

    def emit(ref: ir.Value, index: ir.Value, where: ir.Value) -> None:
        register = ir.VectorType.get((width,), ir.MemRefType(ref.type).element_type)
        address = ptx.Access.all(ref, index, 0, register)[0].address
        ptx.run("@$1 prefetch.global.L2 [$0];", address, *ptx.elements(where))

    ptx.per_thread(emit, (ptx.Input(ref), index, index >= 0))


def atomic_add(ref: Ref, index: Array, amount: Array, where: Array) -> None:
    """ref.ravel()[index] += amount, in float32, in the threads `where`. None waits for it."""

    def emit(ref: ir.Value, index: ir.Value, where: ir.Value, amount: ir.Value) -> None:
        (access,) = ptx.Access.all(ref, index, 0, amount.type)
        operands = access.address, *ptx.elements(where), *ptx.elements(amount)
        ptx.run("@$1 red.relaxed.gpu.global.add.f32 [$0], $2;", *operands)

    ptx.per_thread(emit, (ptx.Output(ref), index, where, amount))


def fetch_add(ref: Ref, index: Array, amount: Array, where: Array) -> Array:
    """ref.ravel()[index] += amount, in int32. Threads `where` get what was there, and others 0."""

    def emit(ref: ir.Value, index: ir.Value, amount: ir.Value, where: ir.Value) -> ir.Value:
        (access,) = ptx.Access.all(ref, index, 0, amount.type)
        before = ptx.asm(
            "mov.b32 $0, 0; @$3 atom.relaxed.gpu.global.add.s32 $0, [$1], $2;",
            results=[ptx.integer(32)],
            operands=[access.address, *ptx.elements(amount), *ptx.elements(where)],
            side_effects=True,
        )
        return ptx.to_register(before)

    return ptx.per_thread(emit, (ptx.Output(ref), index, amount, where), amount.dtype)


def load_row(ref: Ref, row: Array, length: int, valid: Array, prefetch: bool = True) -> list[Array]:
    """The numbers of `ref.reshape(-1, length)[row]` in float32, in as few loads as are aligned."""
    width = vector_width(ref.dtype, length)
    indices = [masked(row * (length // width) + i, valid) for i in range(length // width)]
    vectors = (load(ref, index, width, prefetch=prefetch) for index in indices)
    return [number for each in vectors for number in registers.unpack(registers.widen(each))]


def store_row(ref: Ref, row: Array, numbers: Sequence[Array], valid: Array) -> None:
    """The inverse of `load_row`."""
    width = vector_width(ref.dtype, len(numbers))
    vectors = len(numbers) // width
    for i in range(vectors):
        values = registers.pack(numbers[i * width : (i + 1) * width])
        store(ref, masked(row * vectors + i, valid), values)


def _write(
    instruction: str, ref: Ref, index: Array, offset: int, where: Array, values: Array
) -> None:
    def emit(ref: ir.Value, index: ir.Value, where: ir.Value, register: ir.Value) -> None:
        for access in ptx.Access.all(ref, index, offset, register.type):
            code = f"@$1 {instruction}{access.suffix} [$0], {access.placeholders(2)};"
            ptx.run(code, access.address, *ptx.elements(where), *access.words_of(register))

    ptx.per_thread(emit, (ptx.Output(ref), index, where, values))
