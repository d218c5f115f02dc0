"""Adds up each tile's samples.

    points  (images, queries, groups, points), each with coordinates and a weight
    rows    `depth` channels for each sample, as the `Layout` says
    result  (images, pixels, groups, depth)

In `sum_tiles`, a warp owns a slab of the channels of one tile. A block has nothing in common.

Any number of samples can crowd into one bin. So a long list is cut into parts, and a tile's warp
takes only the first. For each of the others, more warps add up each tile that it reaches. They
leave their sums for `parts.py` to add to the result.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, shared_memory, warp
from jaxdeform._mosaic.loops import loop, when
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.samples import Place, Points, Sample
from jaxdeform._sampling.scatter import queue
from jaxdeform._sampling.scatter.adder import Adder, Piece, Round, Task
from jaxdeform._sampling.scatter.lists import Listing, Lists, list_samples
from jaxdeform._sampling.scatter.parts import add_parts
from jaxdeform._sampling.scatter.queue import Ranges
from jaxdeform._sampling.scatter.tiles import Tile, Tiles
from jaxdeform._shapes.indexing import cdiv, every, ravel, split_index, unravel


@dataclasses.dataclass(frozen=True)
class Scatter(Route):
    tiles: Tiles
    listing: Listing
    adder: Adder
    planes_abreast: int  # whose tiles are added up side by side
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


class _Item(NamedTuple):
    image: Array  # which is past the last if there is nothing to do
    group: Array
    slab: Array
    tile: Array
    owner: Array  # of an extra part: its bin, among those of all planes


def scatter(config: Scatter, like: Spec, points: Points, layout: Layout, rows: Array) -> Array:
    tiles, subwarp, length = config.tiles, config.adder.subwarp, config.listing.part
    (images, _, groups, depth), slabs = like.shape, config.adder.slabs
    a_part, abreast = (math.prod(tiles.reached), slabs), config.planes_abreast

    def of_a_tile(number: Array) -> _Item:
        batch, tile, plane, slab = unravel(number, (-1, tiles.count, abreast, slabs))
        image, group = split_index(batch * abreast + plane, groups)
        # From the last tile to the first, since those of coarse levels take the longest.
        return _Item(image, group, slab, jnp.maximum(tiles.count - 1 - tile, 0), 0 * number - 1)

    def of_a_part(number: Array, lists: Lists, otherwise: _Item) -> _Item:
        part, reached, slab = unravel(number, (-1, *a_part))
        owner = memory.load(lists.owners, part, where=number >= 0)
        image, group, bin = unravel(owner, lists.bins.shape[:3])
        tile, exists = tiles.reached_by(bin, reached)
        image, tile = jnp.where(exists, image, images), jnp.where(exists, tile, 0)
        item = _Item(image, group, slab, tile, owner)
        return jax.tree.map(functools.partial(jnp.where, number >= 0), item, otherwise)

    def store(ref: Ref, row: Sequence[Array], piece: Piece, where: Array) -> None:
        index = ravel((*row, piece.vector), (*ref.shape[:-1], subwarp.vectors))
        # Streaming leaves the L2 cache to the lists and the rows, which other tiles read again.
        where = every([where, subwarp.has(piece.vector)])
        memory.store(ref, index, piece.values, where=where, streaming=True)

    def sum_tiles(number: Array, inputs: Any, outputs: tuple[Ref, Ref], *scratch: Ref) -> None:
        (lists, *_), (out, parts), item = inputs, outputs, of_a_tile(jnp.maximum(number, 0))
        is_extra, (part, reached, _) = number < 0, unravel(~number, (-1, *a_part))
        if parts is not None:
            any_extra = warp.anywhere(is_extra)
            item = loop(any_extra, lambda _, item: of_a_part(~number, lists, item), item)
        tile, is_due = tiles.numbered(item.tile), item.image < images

        # A lane takes each of the tile's sources.
        bin, place, exists = tiles.source(tile, warp.lane())
        bin = ravel((item.image, item.group, bin), lists.bins.shape[:3])
        listed = lists.bin(masked(bin, exists & is_due & (~is_extra | (bin == item.owner))))
        skipped = jnp.where(is_extra, (1 + part - listed.first_part) * length, 0)
        own = listed.first + skipped, jnp.clip(listed.length - skipped, 0, length)
        tag = tiles.tag([jnp.where(exists, i, 0) for i in place])

        def write_part(pieces: list[Piece]) -> None:
            place = unravel(reached, tiles.reached)
            for piece in pieces:
                pixel, inside = tiles.pixel(place, piece.pixel, tiles.reach)
                store(parts, (part, pixel), piece, inside & is_due & is_extra)

        def write(pieces: list[Piece]) -> None:
            for piece in pieces:
                pixel, inside = tiles.pixel(tile.place, piece.pixel, tile.level.size)
                row = item.image, tile.level.first_pixel + pixel, item.group
                store(out, row, piece, inside & is_due & ~is_extra)
            if parts is not None:
                when(any_extra, lambda: write_part(pieces))

        ranges = Ranges(math.prod(tiles.sources), *own, tag)
        _add_up(config, layout, inputs, scratch, item, tile, ranges, write)

    lists, counter = list_samples(config.listing, tiles, points)
    most_parts = images * groups * config.listing.most_parts
    sums = Spec((most_parts, math.prod(tiles.reach), depth), jnp.float32) if most_parts else None
    out, parts = grid.run_warps(
        sum_tiles,
        ((lists, points, rows),),
        (like, sums),
        items=cdiv(images * groups, abreast) * abreast * tiles.count * slabs,
        counter=counter,
        scratch=config.scratch,
        residency=config.residency,
        most_extra=most_parts * math.prod(a_part),
        extra=(lambda inputs: inputs[0].parts() * math.prod(a_part)) if most_parts else None,
    )
    return add_parts(tiles, lists, parts, out, config.parts_in_flight) if most_parts else out


def _add_up(
    config: Scatter,
    layout: Layout,
    inputs: tuple[Lists, Points, Ref],
    scratch: Sequence[Ref],
    item: _Item,
    tile: Tile,
    ranges: Ranges,
    write: Callable[[list[Piece]], None],
) -> None:
    """Adds up the samples in these ranges that touch a tile, and writes the sums."""
    (lists, points, rows), (queues, shared) = inputs, scratch
    tiles, adder, subwarp = config.tiles, config.adder, config.adder.subwarp
    image, group = jnp.minimum(item.image, points.shape[0] - 1), item.group
    origin = tiles.origin(tile.place)

    # Nothing is prefetched. The rest of a cache line is for other tiles, which may come much later.
    def load(row: Array, vector: Array) -> Array:
        index = row + layout.offset(points, vector, subwarp.width)
        where = every([row >= 0, subwarp.has(vector)])
        return memory.load(rows, index, subwarp.width, where=where, prefetch=False)

    def in_rounds(
        load_rows: Callable[[Array], Any], add: Callable[[Round, Any, Any], Any], sums: Any
    ) -> Any:
        def load_round(number: Array, exists: Array) -> Any:
            query, point = split_index(number, points.shape[3])
            row = layout.row(Place(points.shape, image, query, group, point, exists), subwarp.width)
            numbers = points.load(image, query, group, point, prefetch=False)
            return query, point, numbers, row, load_rows(row)

        def add_round(loaded: Any, sums: Any) -> Any:
            query, point, numbers, row, values = loaded
            sample = Sample.at(tiles.sampler, points, image, query, group, point, numbers=numbers)
            axes = sample.stencil.axes
            low = [axis.low - first for axis, first in zip(axes, origin, strict=True)]
            fractions = [axis.fraction for axis in axes]
            return add(Round(row >= 0, row, low, fractions, sample.weight), values, sums)

        rounds = queue.Rounds(load_round, add_round, adder.loads_ahead)
        return queue.in_rounds(config.listing, lists.entries, ranges, queues, rounds, sums)

    adder.add_up(Task(tiles, item.slab, shared, in_rounds, load, write))
