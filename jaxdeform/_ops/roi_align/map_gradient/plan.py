"""Splits the work of a tile that many boxes reach, so that no warp is left with most of it.

Part `p` of a tile's `n` takes every `n`-th box from the `p`-th on. The first is the tile's own,
and each extra one has a slot in the scratch. An example's plan depends on its own boxes alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._ops.roi_align.map_gradient.tiles import MapTiles
from jaxdeform._runtime.op import Spec
from jaxdeform._shapes.indexing import cdiv, span_of, split_index


class Plan(NamedTuple):
    parts: Array  # (examples, tiles): none for a tile that no box reaches
    ends: Array  # (examples, tiles): the slot after each tile's last
    owners: Array  # (examples, slots): the tile of each, or the count of tiles for a spare one


def make_plan(tiles: MapTiles, outlines: Array, slots: int, part_cost: int) -> Plan:
    costs = _costs(tiles, outlines)
    # Parts grow if they would outnumber the slots. The hundredth more allows for rounding.
    most = jnp.maximum(part_cost, 1.01 * costs.sum(1, keepdims=True) / slots)
    extra = jnp.minimum((costs / most).astype(jnp.int32), outlines.shape[1] - 1)
    ends = jnp.cumsum(extra, 1)
    owners = jax.vmap(lambda ends: span_of(ends, lax.iota(jnp.int32, slots), unroll=True))(ends)
    return Plan(jnp.where(costs > 0, extra + 1, 0), ends, owners)


def _costs(tiles: MapTiles, outlines: Array) -> Array:
    """A warp owns a tile, and a lane tests every 32nd box."""
    examples, boxes, _ = outlines.shape

    def weigh_tiles(thread: Array, outlines: Ref, out: Ref) -> None:
        number, _ = split_index(thread, WARP)
        example, tile = tiles.example_and_tile(number)

        def add(i: Array, cost: Array) -> Array:
            return cost + tiles.cost(tile, outlines, example, i * WARP + warp.lane())

        cost = Subwarp(1, WARP, WARP).all_reduce(loop(cdiv(boxes, WARP), add, registers.zeros()))
        memory.store(out, number, cost, where=(example < examples) & (warp.lane() == 0))

    out = Spec((examples, tiles.count), jnp.float32)
    return grid.run(weigh_tiles, (outlines,), out, threads=out.size * WARP)
