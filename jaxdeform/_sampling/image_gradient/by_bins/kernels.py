"""Sums each bin's samples into the pixels of its tile.

    points     (images, queries, groups, points), each with coordinates and a weight
    cotangent  a row of `depth` channels for each sample, as the `Layout` says
    result     (images, pixels, groups, depth)

A block is one warpgroup, since more wait longer at its barriers. It owns a slab of the channels of
one bin, with float32 sums in shared memory. It takes the bin's samples in batches: it sorts a batch
by cell, and walks the buckets. A thread loads a few samples of each batch.

Offsets can crowd any number of samples into one bin. So `sum_extra_parts` first takes most of a
crowded bin's batches, with a block for every few, and `sum_bins` starts from what those found.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic import grid, memory, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, unrolled, when
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.image_gradient.by_bins.buckets import SharedBuckets
from jaxdeform._sampling.image_gradient.by_bins.lists import BinList, Listing, Lists, list_samples
from jaxdeform._sampling.image_gradient.by_bins.seams import Seams
from jaxdeform._sampling.image_gradient.by_bins.tiles import CellTiles
from jaxdeform._sampling.image_gradient.by_bins.walk import Walk, Walker
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, cdiv, ravel, split_index, total, unravel


@dataclasses.dataclass(frozen=True)
class ByBins(Route):
    name = "bins"

    tiles: CellTiles
    subwarp: Subwarp
    batch: int  # samples, which are a multiple of 128
    words: int  # of a sample's entry: its row, any weight, and its fractions
    part: int  # samples, which are a multiple of that
    parts_in_flight: int
    listing: Listing
    walk: Walk
    residency: grid.Residency

    @property
    def scratch(self) -> list[Any]:
        """A block's sums, and its `SharedBuckets`."""
        vectors = math.prod(self.tiles.reach) * self.subwarp.lanes
        sums = shared_memory.array(vectors, jnp.float32, self.subwarp.width)
        return [sums, *SharedBuckets.arrays(self.batch, self.words, self.tiles.cells)]

    @property
    def shared_bytes(self) -> int:
        return shared_memory.size(self.scratch, self.residency.blocks)


def sum_by_bins(
    config: ByBins, sampler: Sampler, like: Spec, points: Points, layout: Layout, cotangent: Array
) -> Array:
    tiles, subwarp, seams = config.tiles, config.subwarp, Seams(config.tiles)

    def new_block(number: Array, vector: Array, inputs: Any, scratch: Sequence[Ref]) -> _Block:
        (lists, points, cotangent), sums, buckets = inputs, scratch[0], SharedBuckets(*scratch[1:])
        return _Block(
            config, sampler, layout, lists, points, cotangent, number, vector, sums, buckets
        )

    def sum_extra_parts(block: Array, _: int, inputs: Any, out: Ref, *scratch: Ref) -> None:
        part, vector = _item_and_vector(subwarp, block)
        own = new_block(inputs[0].owner(part), vector, inputs, scratch)

        def sum_part() -> None:
            bin = own.lists.bin(own.number)
            own.start(lambda *_: registers.zeros(subwarp.width))
            own.add_part(bin, 1 + part - bin.first_part)
            own.finish(lambda pixel, exists, sums: own.store(out, (part, pixel), sums, exists))

        when(warp.reduce_max(own.number) >= 0, sum_part)

    def sum_bins(
        block: Array, _: int, inputs: Any, parts: Ref, out: list[Ref], *scratch: Ref
    ) -> None:
        own = new_block(*_item_and_vector(subwarp, block), inputs, scratch)
        bin, (tile, image, group) = own.lists.bin(own.number), own.place
        in_flight = config.parts_in_flight
        iterations = warp.iterations(bin.parts, in_flight)

        def sum_parts(pixel: Array, exists: Array) -> Array:
            def add(i: Array, sums: Array) -> Array:
                numbers = [i * in_flight + j for j in range(in_flight)]
                places = [((bin.first_part + n, pixel), exists & (n < bin.parts)) for n in numbers]
                return total([sums, *(own.load(parts, *place) for place in places)])

            return loop(iterations, add, registers.zeros(subwarp.width))

        def store(index: Array, exists: Array, sums: Array) -> None:
            local = unravel(index, tiles.reach)
            (pixel, inside), slot = tiles.pixel(tile, local), seams.slot(local)
            own.store(out[0], (image, pixel, group), sums, exists & inside & (slot < 0))
            if seams.slots:
                own.store(out[1], (tile, image, group, slot), sums, exists & inside & (slot >= 0))

        own.start(sum_parts)
        own.add_part(bin, 0)
        own.finish(store)

    lists = list_samples(config.listing, sampler, tiles, points, config.part)
    inputs, bins, depth = (lists, points, cotangent), lists.bins.shape[:3], like.shape[-1]
    run = functools.partial(grid.run_resident, scratch=config.scratch, residency=config.residency)
    parts = Spec((len(lists.owners), math.prod(tiles.reach), depth), jnp.float32)
    parts = run(sum_extra_parts, (inputs,), parts, blocks=len(lists.owners) * subwarp.slabs)
    out = [like, Spec((*bins, seams.slots, depth), jnp.float32)][: 1 + bool(seams.slots)]
    out = run(sum_bins, (inputs, parts), out, blocks=math.prod(bins) * subwarp.slabs)
    if not seams.slots:
        return out[0]
    return seams.join(out[1], out[0], subwarp.width, config.listing.warpgroups)


def _item_and_vector(subwarp: Subwarp, block: Array) -> tuple[Array, Array]:
    """A block's bin or part, and the vector of a row that this thread always has."""
    item, slab = split_index(block + registers.zeros(dtype=jnp.int32), subwarp.slabs)
    return item, subwarp.vector(slab)


@dataclasses.dataclass(frozen=True)
class _Block:
    config: ByBins
    sampler: Sampler
    layout: Layout
    lists: Lists
    points: Points
    cotangent: Ref
    number: Array  # of its bin
    vector: Array
    sums: Ref  # (the pixels that a tile reaches * lanes, width)
    buckets: SharedBuckets

    @property
    def place(self) -> list[Array]:
        """The bin's tile, image and group. In this order, blocks that run together are alike."""
        return unravel(self.number, self.lists.bins.shape[:3])

    def start(self, initial: Callable[[Array, Array], Array]) -> None:
        """Sets the sums to `initial(pixel, whether it exists)`."""

        def visit(pixel: Array, index: Array, exists: Array) -> None:
            shared_memory.store(self.sums, index, initial(pixel, exists), exists)

        self._for_each_pixel(visit)

    def add_part(self, bin: BinList, part: Index) -> None:
        """Parts take a bin's batches in turn, and batches take its samples in turn, 32 at a time.

        So each batch covers the whole tile, and its buckets are of much the same length.
        """
        config, parts = self.config, bin.parts + 1
        batches, _ = split_index(bin.length + (config.batch - 1), config.batch)
        walker = Walker(
            config.walk, config.tiles, config.subwarp, self.buckets, self.sums, self._read
        )

        def add_batch(i: Array, _: None) -> None:
            turns = [j + warp.index() for j in range(0, config.batch // WARP, warp.IN_A_WARPGROUP)]
            indices = [(turn * batches + part + i * parts) * WARP + warp.lane() for turn in turns]
            # Each stage's loads are all on their way before any is waited for.
            places = [self._listed(bin.first + index, index < bin.length) for index in indices]
            loaded = [self.points.load(*place) for place in places]
            self.buckets.sort(list(map(self._entry, places, loaded)))
            walker.add_buckets()

        loop(warp.iterations(batches - part, parts), add_batch, None)

    def finish(self, store: Callable[[Array, Array, Array], None]) -> None:
        """Calls `store(pixel, whether it exists, its sums)`."""

        def visit(pixel: Array, index: Array, exists: Array) -> None:
            store(pixel, exists, shared_memory.load(self.sums, index, exists))

        self._for_each_pixel(visit)

    def load(self, ref: Ref, row: Sequence[Array], where: Array) -> Array:
        return self.config.subwarp.load(ref, self._index(ref, row, where), self.vector)

    def store(self, ref: Ref, row: Sequence[Array], values: Array, where: Array) -> None:
        self.config.subwarp.store(ref, self._index(ref, row, where), self.vector, values)

    def _index(self, ref: Ref, row: Sequence[Array], where: Array) -> Array:
        shape = *ref.shape[:-1], self.config.subwarp.vectors
        return masked(ravel((*row, self.vector), shape), where)

    def _for_each_pixel(self, visit: Callable[[Array, Array, Array], None]) -> None:
        def visit_next(i: Index, _: None) -> None:
            index = i * WARPGROUP + registers.thread_index()
            visit(split_index(index, self.config.subwarp.lanes)[0], index, index < count)

        count = self.sums.shape[0]
        unrolled(cdiv(count, WARPGROUP), visit_next, None)

    def _listed(self, index: Array, exists: Array) -> tuple[Array, ...]:
        """The image, query, group and point of a sample in the list."""
        (images, _, _, taps), (_, image, group) = self.points.shape, self.place
        number = memory.load(self.lists.samples, index, where=exists).astype(jnp.int32)
        query, point = split_index(number, taps)
        return jnp.where(exists, image, images), query, group, point

    def _entry(self, place: Sequence[Array], loaded: Any) -> tuple[Array, Array, Array]:
        """For `SharedBuckets.sort`."""
        sample = Sample.at(self.sampler, self.points, *place, numbers=loaded)
        numbers: list[Any] = [] if self.points.weights is None else [sample.weight]
        numbers += [axis.fraction for axis in sample.stencil.axes if self.sampler.span > 1]
        words = [lax.bitcast_convert_type(number, jnp.int32) for number in numbers]
        entry = registers.pack([self.layout.row(sample, self.config.subwarp.width), *words])
        assert entry.shape[1] == self.config.words
        return sample.valid, self.config.tiles.locate(sample)[1], entry

    def _read(self, exists: Array, entry: Array) -> tuple[Array, Sequence[Any]]:
        """For `Walker`."""
        subwarp, (row, *words) = self.config.subwarp, registers.unpack(entry)
        numbers = [lax.bitcast_convert_type(word, jnp.float32) for word in words]
        weight = registers.zeros() + 1 if self.points.weights is None else numbers.pop(0)
        index = row + self.layout.offset(self.points, self.vector, subwarp.width)
        where = exists & subwarp.has(self.vector)
        values = memory.load(self.cotangent, index, subwarp.width, where=where)
        return registers.widen(values), self.sampler.coefficients(numbers, weight)
