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

from jaxdeform._mosaic import ptx, warp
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
    n, kind, depth = len(b), KINDS[b[0].dtype.name], 4 * b[0].shape[1] * len(b)
    code = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {placeholders(0, 4)}, "
        f"{placeholders(8, 2 * n)}, {placeholders(8 + 2 * n, n)}, {placeholders(4, 4)};"
    )

    def emit(upper: ir.Value, lower: ir.Value, *factors: ir.Value) -> list[ir.Value]:
        operands = ptx.elements(upper) + ptx.elements(lower)
        operands += [word for factor in factors for word in ptx.words(factor, 32)]
        got = ptx.asm(code, results=[ir.F32Type.get()] * 4, operands=operands, side_effects=True)
        return [ptx.to_register(got[:2]), ptx.to_register(got[2:])]

    return ptx.per_thread(emit, (*sums, *a, *b), [jnp.float32] * 2, 2)


def in_order(words: Sequence[Sequence[T]]) -> list[T]:
    """The words of `tiles`' fragments, as one `a` after another."""
    pairs = zip(words[::2], words[1::2], strict=True)
    return [word for pair in pairs for both in zip(*pair, strict=True) for word in both]


def _address(memory: ir.Value, index: ir.Value) -> ir.Value:
    """In 32 bits throughout, so that the constants of an index end up in the instruction."""
    distance = arith.muli(ptx.elements(index)[0], mgpu.c(ptx.VECTOR_BYTES, ptx.integer(32)))
    return arith.addi(ptx.shared_base(memory), distance)
