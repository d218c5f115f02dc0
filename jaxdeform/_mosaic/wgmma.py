"""Hopper's matrix products, which a warpgroup starts and its tensor cores finish alone.

Mosaic's own cannot take float32 from registers.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jaxdeform._mosaic import mma, ptx, tiles
from jaxdeform._mosaic.tiles import LINE, Tile

MAX_COLUMNS = 256  # of the sums
_SWIZZLE_128 = 1 << 30  # in a descriptor's high word


def multiply(
    sums: Sequence[Array], a: Sequence[Array] | Tile, b: Tile, transposed: bool = False
) -> list[Array]:
    """sums + a @ b.T, or in 16 bits sums + a.T @ b if `transposed`. Only `finish` may read it."""
    dtype, count = b.ref.dtype, 2 * len(sums)
    kind, depth = mma.KINDS[dtype.name], 2 * tiles.width(dtype)
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.f32.{kind}.{kind}"
    in_memory = [a, b] if isinstance(a, Tile) else [b]
    fragments = [] if isinstance(a, Tile) else a
    flags = f", {int(transposed)}" * len(in_memory) * (kind != "tf32")

    code = "{ .reg .b64 a, b; .reg .b32 low; wgmma.fence.sync.aligned; "
    for k in range(b.rows // depth if transposed else b.vectors // 2):
        code += _describe("b", 2 * count, b, k, transposed)
        if isinstance(a, Tile):
            left, code = "a", code + _describe("a", 2 * count + 1, a, k, transposed)
        else:
            left = ptx.placeholders(2 * count + 1 + 4 * k, 4)
        code += f"{name} {ptx.placeholders(0, count)}, {left}, b, 1, 1, 1{flags}; "
    code += "wgmma.commit_group.sync.aligned; }"

    def emit(*values: ir.Value) -> list[ir.Value]:
        pairs, rest = values[: len(sums)], values[len(sums) :]
        places, vectors = rest[: 2 * len(in_memory)], rest[2 * len(in_memory) :]
        starts = list(map(_start, places[::2], places[1::2]))[::-1]
        words = mma.in_order([ptx.words(vector, 32) for vector in vectors])
        return _in_place(code, pairs, starts + words)

    places = [x for t in in_memory for x in (ptx.Input(t.ref), jnp.int32(t.start))]
    return ptx.per_thread(emit, (*sums, *places, *fragments), [jnp.float32] * len(sums), 2)


def finish(sums: Sequence[Array] = ()) -> list[Array]:
    """Waits for all of the warp's products. It returns `sums`, which may then be read."""
    ptx.per_thread(lambda: ptx.run("wgmma.wait_group.sync.aligned 0;"), ())
    types = [jnp.float32] * len(sums)
    return ptx.per_thread(lambda *pairs: _in_place("", pairs), sums, types, 2) if sums else []


def fence() -> None:
    """Puts this thread's writes to shared memory before the products that follow a barrier."""
    ptx.per_thread(lambda: ptx.run("fence.proxy.async.shared::cta;"), ())


def _describe(name: str, start: int, tile: Tile, k: int, transposed: bool) -> str:
    """Code for the descriptor of a tile's `k`-th 32 bytes of columns, or else 16 rows."""
    line, vector = divmod(2 * k, LINE)
    offset = tile.distance(atoms=2 * k) if transposed else tile.distance(lines=line) + vector
    low, high = tile.distance(lines=1) << 16 | offset, _SWIZZLE_128 | tile.distance(atoms=1)
    return f"add.u32 low, ${start}, {low}; mov.b64 {name}, {{low, {high}}}; "


def _start(memory: ir.Value, start: ir.Value) -> ir.Value:
    """A descriptor has 14 bits for it, in vectors."""
    vectors = arith.shrui(ptx.shared_base(memory), mgpu.c(4, start.type))
    return arith.addi(arith.andi(vectors, mgpu.c(2**14 - 1, start.type)), start)


def _in_place(
    code: str, pairs: Sequence[ir.Value], more: Sequence[ir.Value] = ()
) -> list[ir.Value]:
    numbers = [number for pair in pairs for number in ptx.elements(pair)]
    types = [number.type for number in numbers]
    got = ptx.asm(code, results=types, operands=[*numbers, *more], side_effects=True, tied=True)
    return [ptx.to_register(got[i : i + 2]) for i in range(0, len(got), 2)]
