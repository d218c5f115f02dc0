"""Sums each tile's gradient in registers, box after box and bin after bin, so in a fixed order.

    table       (examples, R, bins, COLUMNS)
    cotangent   (examples, R, bins, C)
    partials    (examples, slots, a tile's pixels, C), in float32

A warp owns a part of a tile, and a lane a vector of its channels. The lanes test 32 boxes at once,
and then 32 bins of each box that reaches the tile. A bin's samples are a lattice, so its weight on
a pixel is one for the row times one for the column: its cotangent is read once, however many
samples it has.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._ops.roi_align.bins import COLUMNS, Bin, Samples, along
from jaxdeform._ops.roi_align.map_gradient.plan import Plan, make_plan
from jaxdeform._ops.roi_align.map_gradient.tiles import MapTile, MapTiles
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.sampler import split
from jaxdeform._shapes.indexing import Index, Shape, cdiv, every, ravel, total, unravel

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class MapGradient:
    subwarp: Subwarp  # a whole warp
    tile: Shape
    slots: int  # for an example's extra parts
    part_cost: int  # over which a tile is split
    bins_in_flight: int


class _Inputs(NamedTuple):
    outlines: Any
    table: Any
    cotangent: Any


def map_gradients(
    config: MapGradient,
    table: Array,
    maps: Sequence[Array],
    wanted: Sequence[bool],
    cotangent: Array,
) -> dict[int, Array]:
    """By level, for those that are `wanted`."""
    (examples, images, *_, channels), subwarp = maps[0].shape, config.subwarp
    tiles = MapTiles(config.tile, images, tuple(x.shape[2:4] for x in maps), tuple(wanted))
    pixels = list(itertools.product(*map(range, config.tile)))

    def partial(example: Array, slot: Array, pixel: int, vector: Array, valid: Array) -> Array:
        shape = examples, config.slots, len(pixels), subwarp.vectors
        return masked(ravel((example, slot, pixel, vector), shape), valid)

    def sum_extra_boxes(thread: Array, inputs: _Inputs, plan: Plan, out: Ref) -> None:
        example, slot, column, _ = unravel(thread, (-1, config.slots, subwarp.slabs, WARP))
        owner = memory.load(plan.owners, example * config.slots + slot, where=example < examples)
        used, vector = (example < examples) & (owner < tiles.count), subwarp.vector(column)
        number = masked(example * tiles.count + owner, used)
        part, parts = memory.load(plan.ends, number) - slot, memory.load(plan.parts, number)
        sums = _sum_part(config, tiles, inputs, example, tiles.at(owner), vector, part, parts)
        for pixel, values in enumerate(sums):
            subwarp.store(out, partial(example, slot, pixel, vector, used), vector, values)

    def sum_boxes_on_tiles(
        thread: Array, inputs: _Inputs, plan: Plan, partials: Ref, out: dict[int, Ref]
    ) -> None:
        number, column, _ = unravel(thread, (-1, subwarp.slabs, WARP))
        (example, tile), vector = tiles.example_and_tile(number), subwarp.vector(column)
        number = masked(number, example < examples)
        end, parts = memory.load(plan.ends, number), memory.load(plan.parts, number)

        def add_extra_part(i: Array, sums: list[Array]) -> list[Array]:
            rows = (
                partial(example, end - 1 - i, p, vector, i < parts - 1) for p in range(len(sums))
            )
            return list(map(jnp.add, sums, (subwarp.load(partials, row, vector) for row in rows)))

        sums = _sum_part(config, tiles, inputs, example, tile, vector, 0, parts)
        sums = loop(warp.reduce_max(parts - 1), add_extra_part, sums)
        for pixel, values in zip(pixels, sums, strict=True):
            place: list[Array] = list(map(jnp.add, tile.corner, pixel))
            inside = every([example < examples, *map(jnp.less, place, tile.map_size)])
            shape: list[Index] = [examples, images, *tile.map_size]
            index = ravel((example, tile.image, *place), shape) * subwarp.vectors + vector
            for level, ref in out.items():
                subwarp.store(ref, masked(index, inside & (tile.level == level)), vector, values)

    inputs = _Inputs(tiles.outlines(table), table, cotangent)
    plan = make_plan(tiles, inputs.outlines, config.slots, config.part_cost)
    threads = examples * subwarp.slabs * WARP
    scratch = Spec((examples, config.slots, len(pixels), channels), jnp.float32)
    partials = grid.run(sum_extra_boxes, (inputs, plan), scratch, threads=threads * config.slots)
    out = {level: Spec.like(x) for level, x in enumerate(maps) if wanted[level]}
    everything = inputs, plan, partials
    return grid.run(sum_boxes_on_tiles, everything, out, threads=threads * tiles.count)


def _sum_part(
    config: MapGradient,
    tiles: MapTiles,
    inputs: _Inputs,
    example: Array,
    tile: MapTile,
    vector: Array,
    part: Index,
    parts: Array,
) -> list[Array]:
    """A vector for each of the tile's pixels, summed over one part's boxes."""
    subwarp, (_, boxes, bins, _) = config.subwarp, inputs.table.shape

    def add_boxes(i: Array, sums: list[Array]) -> list[Array]:
        box = (i * WARP + warp.lane()) * parts + part

        def add_box(lane: Array, live: Array, sums: list[Array]) -> list[Array]:
            first = (example * boxes + warp.shuffle(box, lane)) * bins
            end = jnp.where(live, first + bins, 0)
            return loop(cdiv(bins, WARP), lambda j, s: add_bins(first + j * WARP, end, s), sums)

        reaches = (parts > 0) & (tiles.cost(tile, inputs.outlines, example, box) > 0)
        return _over_lanes(reaches, add_box, sums)

    def add_bins(first: Array, end: Array, sums: list[Array]) -> list[Array]:
        own = first + warp.lane()
        bin = Bin.of(memory.load_row(inputs.table, own, COLUMNS, own < end))
        rows, columns = _weights(tiles, tile, bin)

        def add_bin(lane: Array, live: Array, sums: list[Array]) -> list[Array]:
            index = masked((first + lane) * subwarp.vectors + vector, live)
            incoming = registers.widen(subwarp.load(inputs.cotangent, index, vector))
            factors = itertools.product(*subwarp.broadcast((rows, columns), lane))
            return [_add(s, incoming, a * b) for s, (a, b) in zip(sums, factors, strict=True)]

        reaches = (total(rows) > 0) & (total(columns) > 0)
        return _over_lanes(reaches, add_bin, sums, config.bins_in_flight)

    left = jnp.where(parts == 0, parts, boxes - part)
    rounds = warp.iterations(left, WARP * jnp.maximum(parts, 1))
    return loop(rounds, add_boxes, [registers.zeros(subwarp.width)] * math.prod(config.tile))


def _weights(tiles: MapTiles, tile: MapTile, bin: Bin) -> tuple[list[Array], list[Array]]:
    """A bin's weight on each of a tile's rows, and on each of its columns."""
    spans = _span(bin.y, *tiles.reach(tile, 0)), _span(bin.x, *tiles.reach(tile, 1))
    reaches = every(count > 0 for _, count in spans)

    def on_axis(axis: int, samples: Samples) -> list[Array]:
        begin, count = spans[axis][0], jnp.where(reaches, spans[axis][1], 0)

        def add(i: Array, weights: list[Array]) -> list[Array]:
            place = along(samples.position(begin + i), tile.map_size[axis])
            low, t = jnp.where(i < count, place.low - tile.corner[axis], -2), place.fraction
            return [
                weight + jnp.where(low == pixel, 1 - t, jnp.where(low == pixel - 1, t, 0))
                for pixel, weight in enumerate(weights)
            ]

        return loop(warp.reduce_max(count), add, [registers.zeros()] * tiles.shape[axis])

    scale = jnp.where(reaches, bin.weight, 0)
    return [scale * weight for weight in on_axis(0, bin.y)], on_axis(1, bin.x)


def _span(samples: Samples, low: Array, high: Array) -> tuple[Array, Array]:
    """The first of the samples from `low` to `high`, and how many there are."""
    begin, end = samples.between(low, high)
    first = -split(-begin)[0]  # rounded up
    return first, end.astype(jnp.int32) - first


def _add(sums: Array, values: Array, weight: Array) -> Array:
    """An infinite cotangent stays off the pixels that its bin does not read."""
    return registers.where(weight > 0, sums + registers.scale(values, weight), sums)


def _over_lanes(
    chosen: Array, visit: Callable[[Array, Array, T], T], state: T, unroll: int = 1
) -> T:
    """Calls `visit(lane, live, state)` for each chosen lane in turn. Any more are not `live`."""

    def visit_next(_: Array, carry: tuple[Array, T]) -> tuple[Array, T]:
        lanes, state = carry
        for _copy in range(unroll):
            lanes, state = lanes & (lanes - 1), visit(warp.first_of(lanes), lanes != 0, state)
        return lanes, state

    lanes = warp.ballot(chosen)
    return loop(warp.iterations(registers.popcount(lanes), unroll), visit_next, (lanes, state))[1]
