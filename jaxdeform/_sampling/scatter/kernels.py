"""Adds up each tile's samples.

    points  (images, queries, groups, points), each with coordinates and a weight
    rows    `depth` channels for each sample, as the `Layout` says
    result  (images, pixels, groups, depth)

In `sum_tiles`, a warp owns a slab of the channels of one tile. A block has nothing in common.

Any number of samples can crowd into one bin. So a long list is cut into parts, of which `sum_tiles`
takes only the first. Before it, `sum_parts` adds up each of the others, with a warp for each tile
that it reaches, and `join_parts` adds those sums to each other.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref, masked, vector_width
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.samples import Place, Points, Sample
from jaxdeform._sampling.scatter import queue
from jaxdeform._sampling.scatter.adder import Adder, Piece, Round, Task
from jaxdeform._sampling.scatter.lists import Listing, Lists, list_samples
from jaxdeform._sampling.scatter.queue import Ranges
from jaxdeform._sampling.scatter.tiles import Tile, Tiles
from jaxdeform._shapes.indexing import cdiv, every, ravel, split_index, total, unravel


@dataclasses.dataclass(frozen=True)
class Scatter(Route):
    tiles: Tiles
    listing: Listing
    adder: Adder
    parts_in_flight: int
    residency: grid.Residency

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.adder.name

    @property
    def scratch(self) -> list[Any]:
        return [queue.array(self.listing), self.adder.array(self.tiles)]

    @property
    def shared_bytes(self) -> int:
        return shared_memory.size(self.scratch, self.residency.blocks)


def scatter(config: Scatter, like: Spec, points: Points, layout: Layout, rows: Array) -> Array:
    tiles, subwarp, part = config.tiles, config.adder.subwarp, config.listing.part
    (images, _, groups, depth), slabs = like.shape, config.adder.slabs
    a_part = math.prod(tiles.reached), slabs

    def index_in(ref: Ref, row: Sequence[Array], piece: Piece, where: Array) -> Array:
        index = ravel((*row, piece.vector), (*ref.shape[:-1], subwarp.vectors))
        return masked(index, every([where, subwarp.has(piece.vector)]))

    def sum_parts(item: Array, inputs: Any, out: Ref, *scratch: Ref) -> None:
        lists, (number, reached, slab) = inputs[0], unravel(item, (-1, *a_part))
        owner, place = lists.owner(number), unravel(reached, tiles.reached)

        def write(pieces: list[Piece]) -> None:
            for piece in pieces:
                pixel, inside = tiles.pixel(place, piece.pixel, tiles.reach)
                index = index_in(out, (number, pixel), piece, inside & (owner >= 0))
                memory.store(out, index, piece.values)

        image, group, bin = unravel(jnp.maximum(owner, 0), lists.bins.shape[:3])
        listed = lists.bin(owner)
        skipped = (1 + number - listed.first_part) * part
        length = jnp.where((warp.lane() == 0) & (owner >= 0), listed.length - skipped, 0)
        ranges = Ranges(1, listed.first + skipped, jnp.minimum(length, part), tiles.tag(place))
        task = image, group, slab, tiles.reached_by(bin, place)
        _add_up(config, layout, inputs, scratch, *task, ranges, write)

    def sum_tiles(item: Array, inputs: Any, parts: Ref | None, out: Ref, *scratch: Ref) -> None:
        image, number, group, slab = unravel(item, (-1, tiles.count, groups, slabs))
        if len(tiles.sampler.levels) > 1:  # the coarse ones have the most samples, and go first
            number, image, group, slab = unravel(item, (-1, images, groups, slabs))
            image = jnp.where(number < tiles.count, image, images)
            number = jnp.minimum(number, tiles.count - 1)
        lists, tile = inputs[0], tiles.numbered(tiles.count - 1 - number)
        bin, place, exists = tiles.source(tile, warp.lane())
        index = ravel((image, group, bin), lists.bins.shape[:3])
        listed = lists.bin(masked(index, exists & (image < images)))
        tag = tiles.tag([jnp.where(exists, i, 0) for i in place])
        ranges = Ranges(
            math.prod(tiles.sources), listed.first, jnp.minimum(listed.length, part), tag
        )

        def add_parts(pieces: list[Piece], waiting: Array) -> tuple[list[Piece], Array]:
            """Of the first of the sources that are `waiting`."""
            source = warp.first_of(waiting) & (WARP - 1)
            number, *there = (warp.shuffle(n, source) for n in (listed.first_part, *place))

            def add(piece: Piece) -> Piece:
                pixel, inside = tiles.pixel(there, piece.pixel, tiles.reach)
                index = index_in(parts, (number, pixel), piece, inside & (waiting != 0))
                return piece._replace(
                    values=piece.values + memory.load(parts, index, subwarp.width)
                )

            return list(map(add, pieces)), waiting & (waiting - 1)

        def write(pieces: list[Piece]) -> None:
            if parts is not None:
                crowded = warp.ballot(listed.parts > 0)
                count = warp.reduce_max(registers.popcount(crowded))
                pieces, _ = loop(count, lambda _, state: add_parts(*state), (pieces, crowded))
            for piece in pieces:
                pixel, inside = tiles.pixel(tile.place, piece.pixel, tile.level.size)
                row = image, tile.level.first_pixel + pixel, group
                memory.store(
                    out, index_in(out, row, piece, inside & (image < images)), piece.values
                )

        _add_up(config, layout, inputs, scratch, image, group, slab, tile, ranges, write)

    lists, counters = list_samples(config.listing, tiles, points)
    run = functools.partial(grid.run_warps, scratch=config.scratch, residency=config.residency)
    inputs, parts = (lists, points, rows), None
    if lists.owners is not None:
        parts = run(
            sum_parts,
            (inputs,),
            Spec((len(lists.owners), math.prod(tiles.reach), depth), jnp.float32),
            items=len(lists.owners) * math.prod(a_part),
            counter=counters[0],
            how_many=lambda inputs: inputs[0].parts() * math.prod(a_part),
        )
        parts = _join(lists, parts, config.parts_in_flight)
    items = images * tiles.count * groups * slabs
    return run(sum_tiles, (inputs, parts), like, items=items, counter=counters[1])


def _add_up(
    config: Scatter,
    layout: Layout,
    inputs: tuple[Lists, Points, Ref],
    scratch: Sequence[Ref],
    image: Array,
    group: Array,
    slab: Array,
    tile: Tile,
    ranges: Ranges,
    write: Callable[[list[Piece]], None],
) -> None:
    """Adds up the samples in these ranges that touch a tile, and writes the sums."""
    (lists, points, rows), (queues, shared) = inputs, scratch
    tiles, adder, subwarp = config.tiles, config.adder, config.adder.subwarp

    image, origin = jnp.minimum(image, points.shape[0] - 1), tiles.origin(tile.place)

    def load(row: Array, vector: Array) -> Array:
        index = row + layout.offset(points, vector, subwarp.width)
        return memory.load(rows, index, subwarp.width, where=every([row >= 0, subwarp.has(vector)]))

    def in_rounds(
        load_rows: Callable[[Array], Any], add: Callable[[Round, Any, Any], Any], sums: Any
    ) -> Any:
        def load_round(number: Array, exists: Array) -> Any:
            query, point = split_index(number, points.shape[3])
            row = layout.row(Place(points.shape, image, query, group, point, exists), subwarp.width)
            return query, point, points.load(image, query, group, point), row, load_rows(row)

        def add_round(loaded: Any, sums: Any) -> Any:
            query, point, numbers, row, values = loaded
            sample = Sample.at(tiles.sampler, points, image, query, group, point, numbers=numbers)
            axes = sample.stencil.axes
            low = [axis.low - first for axis, first in zip(axes, origin, strict=True)]
            fractions = [axis.fraction for axis in axes]
            return add(Round(row >= 0, row, low, fractions, sample.weight), values, sums)

        return queue.in_rounds(
            config.listing, lists.entries, ranges, queues, load_round, add_round, sums
        )

    adder.add_up(Task(tiles, slab, shared, in_rounds, load, write))


def _join(lists: Lists, parts: Array, in_flight: int) -> Array:
    """Leaves the sum of each bin's parts in its first. The parts' blocks share out its numbers."""
    width = vector_width(parts.dtype, parts.shape[-1])
    vectors = math.prod(parts.shape[1:]) // width

    def join_parts(thread: Array, lists: Lists, parts: Ref) -> None:
        number, thread = split_index(thread, WARPGROUP)
        bin = lists.bin(lists.owner(number))
        own, stride = number - bin.first_part, jnp.maximum(bin.parts, 1)

        def join_vector(i: Array, _: None) -> None:
            vector = (own + i * stride) * WARPGROUP + thread
            first = masked(bin.first_part * vectors + vector, vector < vectors)

            def add(j: Array, sums: Array) -> Array:
                numbers = (j * in_flight + k for k in range(in_flight))
                indices = (masked(first + n * vectors, n < bin.parts) for n in numbers)
                return total([sums, *(memory.load(parts, index, width) for index in indices)])

            sums = loop(warp.iterations(bin.parts, in_flight), add, registers.zeros(width))
            memory.store(parts, first, sums)

        turns = jnp.where(bin.parts > 1, cdiv(vectors, WARPGROUP) - own, 0)
        loop(warp.iterations(turns, stride), join_vector, None)

    return grid.run(join_parts, (lists,), parts, threads=len(parts) * WARPGROUP)
