"""A warp's matrix products on tensor cores, which every card from Ampere on has.

A fragment is an 8x8 matrix that a warp holds as a `(128, 2)` array. A quad, four neighbouring
lanes, has a row of it, and each of those lanes two neighbouring columns. In shared memory a row
is one vector of an array of 16-byte vectors. In float32, a lane has one column of four.
"""

from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from jaxdeform._mosaic import ptx, target, warp
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import placeholders

SIDE = 8  # of a fragment
KINDS = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32"}

T = TypeVar("T")


def row() -> Array:
    """This thread's row of a fragment."""
    return warp.lane() >> 2


def column() -> Array:
    """The first of this thread's two columns of a fragment."""
    return (warp.lane() & 3) * 2


def load(ref: Ref, index: Array, count: int, transposed: bool = False) -> list[Array]:
    """list(ref[index[: 8 * count]].reshape(count, 8, 8)), for each warp's `index`.

    It loads 1, 2 or 4 fragments, each `transposed` or not.
    """
    code = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    width = 4 // ref.dtype.itemsize

    def emit(memory: ir.Value, index: ir.Value) -> list[ir.Value]:
        words = ptx.asm(
            f"{code} {placeholders(0, count)}, [${count}];",
            results=[ptx.integer(32)] * count,
            operands=[_address(memory, index)],
            side_effects=True,
        )
        pair = ir.VectorType.get((width,), ir.MemRefType(memory.type).element_type)
        return [vector.bitcast(pair, ptx.to_register([word])) for word in words]

    return ptx.per_thread(emit, (ptx.Input(ref), index), [ref.dtype] * count, width)


def store(ref: Ref, index: Array, fragment: Array) -> None:
    """ref[index[::4]] = fragment, for each warp. The lanes of a quad give the same `index`."""

    def emit(memory: ir.Value, index: ir.Value, column: ir.Value, pair: ir.Value) -> None:
        offset = arith.muli(ptx.elements(column)[0], mgpu.c(2, ptx.integer(32)))
        address = arith.addi(_address(memory, index), offset)
        ptx.run("st.shared.b32 [$0], $1;", address, *ptx.words(pair, 32))

    ptx.per_thread(emit, (ptx.Output(ref), index, column(), fragment.astype(ref.dtype)))


def multiply(sums: Sequence[Array], a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    """[sums[i] + sum(a[2 * k + i] @ b[k].T for k in range(len(b))) for i in (0, 1)], in each warp.

    `b` has one fragment or two, and `sums` are float32.
    """

    def emit(upper: ir.Value, lower: ir.Value, *factors: ir.Value) -> list[ir.Value]:
        words = [word for factor in factors for word in ptx.words(factor, 32)]
        got = _multiply(b[0].dtype, ptx.elements(upper) + ptx.elements(lower), words)
        return [ptx.to_register(got[:2]), ptx.to_register(got[2:])]

    return ptx.per_thread(emit, (*sums, *a, *b), [jnp.float32] * 2, 2)


def transpose(values: Array) -> Array:
    """Of a 16-bit vector whose pairs are fragments, each of those transposed."""

    def emit(register: ir.Value) -> ir.Value:
        code, words = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", []
        for word in ptx.words(register, 32):
            words += ptx.asm(code, results=[word.type], operands=[word], side_effects=True)
        return vector.bitcast(register.type, ptx.to_register(words))

    return ptx.per_thread(emit, (values,), values.dtype, values.shape[1])


def multiply_vectors(sums: Sequence[Array], a: Array, b: Sequence[Array]) -> list[Array]:
    """`multiply` in 16 bits, for each of the fragments that are the pairs of `sums` and `b`.

    The pairs of `a` are its four fragments. A T4 has it too, in float16, as two instructions.
    """

    def emit(*vectors: ir.Value) -> list[ir.Value]:
        upper, lower = map(ptx.elements, vectors[:2])
        left, *right = (ptx.words(each, 32) for each in vectors[2:])
        for n, words in enumerate(zip(*right, strict=True)):
            pair = slice(2 * n, 2 * n + 2)
            got = upper[pair] + lower[pair]
            if target.is_before_ampere():
                for k, word in enumerate(words):
                    got = _multiply(a.dtype, got, [*left[2 * k : 2 * k + 2], word])
            else:
                got = _multiply(a.dtype, got, [*left, *words])
            upper[pair], lower[pair] = got[:2], got[2:]
        return [ptx.to_register(upper), ptx.to_register(lower)]

    return ptx.per_thread(emit, (*sums, a, *b), [jnp.float32] * 2, sums[0].shape[1])


def in_order(words: Sequence[Sequence[T]]) -> list[T]:
    """The words of `tiles`' fragments, as one `a` after another."""
    pairs = zip(words[::2], words[1::2], strict=True)
    return [word for pair in pairs for both in zip(*pair, strict=True) for word in both]


def _multiply(dtype: jnp.dtype, sums: list[ir.Value], words: list[ir.Value]) -> list[ir.Value]:
    n, kind = len(words) // 3, KINDS[dtype.name]
    code = (
        f"mma.sync.aligned.m16n8k{16 * n // dtype.itemsize}.row.col.f32.{kind}.{kind}.f32 "
        f"{placeholders(0, 4)}, {placeholders(8, 2 * n)}, {placeholders(8 + 2 * n, n)}, "
        f"{placeholders(4, 4)};"
    )
    return ptx.asm(code, results=[ir.F32Type.get()] * 4, operands=sums + words, side_effects=True)


def _address(memory: ir.Value, index: ir.Value) -> ir.Value:
    """In 32 bits throughout, so that the constants of an index end up in the instruction."""
    distance = arith.muli(ptx.elements(index)[0], mgpu.c(ptx.VECTOR_BYTES, ptx.integer(32)))
    return arith.addi(ptx.shared_base(memory), distance)
