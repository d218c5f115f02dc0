"""Lists the samples of each bin, in the order of their numbers.

    points  (images, queries, groups, points), each with coordinates and a weight
    result  `Lists`

A plane is one group of one image, and a bin is one tile of a plane. This is one pass of a counting
sort, over chunks of a plane's samples. In `rank_samples` a warp owns a chunk, and counts its way
through that: samples lie near their neighbours, so 32 of them take only a few atomics. No other
warp has those counters, so every run gives the same ranks. In `plan_bins` a warp owns a bin, and
adds up its chunks' counts. In `place_samples` a thread owns a sample, and lists its number.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.image_gradient.by_bins.tiles import CellTiles
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, Shape, cdiv, ravel, split_index, starts, unravel

_COUNTS = 4  # in a vector


@dataclasses.dataclass(frozen=True)
class Listing:
    chunk: int  # samples, which are a multiple of 32 times the next
    samples_in_flight: int
    warpgroups: int


class BinList(NamedTuple):
    """So that no block has too much to do, a crowded bin has extra parts, for other blocks."""

    first: Array  # in `Lists.samples`
    length: Array
    first_part: Array  # the number of the first of its extra parts
    parts: Array  # how many of those it has


class Lists(NamedTuple):
    """Arrays outside a kernel, and refs inside."""

    samples: Any  # (images * groups * queries * points,): each one's number in its plane
    bins: Any  # (tiles, images, groups, 4): the fields of `BinList`
    owners: Any  # (the most extra parts that there can be,): each one's bin
    taken: Any  # (1 + images * groups,): the extra parts that there are, then each plane's samples

    def bin(self, number: Array) -> BinList:
        return BinList(*registers.unpack(memory.load(self.bins, number, len(BinList._fields))))

    def owner(self, part: Array) -> Array:
        """An extra part's bin, masked if there is no such part."""
        exists = part < memory.load(self.taken, part * 0)
        return masked(memory.load(self.owners, part, where=exists), exists)


def list_samples(
    config: Listing, sampler: Sampler, tiles: CellTiles, points: Points, part: int
) -> Lists:
    """A bin has an extra part for each `part` samples, or fewer, beyond the first so many."""
    images, queries, groups, taps = points.shape
    samples = queries * taps
    chunks = cdiv(samples, config.chunk)
    table = tiles.count, images, groups, cdiv(chunks, _COUNTS) * _COUNTS
    own_tiles, ranks, counts = _rank(config, sampler, tiles, points, table)
    bins, owners, taken, counts = _plan(config, counts, samples, part)

    def place_samples(
        thread: Array, own_tiles: Ref, ranks: Ref, counts: Ref, bins: Ref, out: Ref
    ) -> None:
        image, group, number = unravel(thread, (-1, groups, samples))
        tile, rank = (
            memory.load(ref, thread, where=image < images).astype(jnp.int32)
            for ref in (own_tiles, ranks)
        )
        inside = (image < images) & (tile < tiles.count)
        chunk, _ = split_index(number, config.chunk)
        first = memory.load(bins, ravel((tile, image, group, 0), bins.shape), where=inside)
        before = memory.load(counts, ravel((tile, image, group, chunk), table), where=inside)
        memory.store(out, first + before + rank, number, where=inside)

    listed = grid.run(
        place_samples,
        (own_tiles, ranks, counts, bins),
        _numbers(points.count, samples),
        threads=points.count,
        warpgroups=config.warpgroups,
        items_per_thread=config.samples_in_flight,
    )
    return Lists(listed, bins, owners, taken)


def _rank(config: Listing, sampler: Sampler, tiles: CellTiles, points: Points, table: Shape) -> Any:
    """Each sample's tile, and its rank among its chunk's samples there; and a `table` of counts."""
    images, queries, groups, taps = points.shape
    samples, step = queries * taps, config.samples_in_flight * WARP
    chunks = cdiv(samples, config.chunk)

    def rank_samples(thread: Array, points: Points, out: tuple[Ref, Ref, Ref]) -> None:
        own_tiles, ranks, counts = out
        image, chunk, group, lane = unravel(thread, (-1, chunks, groups, WARP))

        def numbers(i: Index) -> list[Array]:
            return [chunk * config.chunk + i * step + j + lane for j in range(0, step, WARP)]

        def place(number: Array) -> tuple[Array, ...]:
            query, point = split_index(number, taps)
            return jnp.where(number < samples, image, images), query, group, point

        def prefetch(i: Index) -> list[Any]:
            return [points.load(*place(number)) for number in numbers(i)]

        def count(number: Array, loaded: Any) -> Any:
            """The first lane in each tile counts for all of them. Outside is one tile more."""
            sample = Sample.at(sampler, points, *place(number), numbers=loaded)
            tile, _, inside = tiles.locate(sample)
            peers = warp.match(tile := jnp.where(inside, tile, tiles.count))
            leads = inside & (warp.count_before(peers) == 0)
            counter = ravel((tile, image, group, chunk), table)
            before = memory.fetch_add(counts, counter, registers.popcount(peers), leads)
            warp.sync()
            index = masked((image * groups + group) * samples + number, sample.valid)
            return index, tile, peers, before

        def rank_next(i: Index, loaded: list[Any]) -> list[Any]:
            following = prefetch(i + 1)
            # All the atomics are on their way before any is waited for.
            for index, tile, peers, before in list(map(count, numbers(i), loaded)):
                rank = warp.shuffle(before, warp.first_of(peers)) + warp.count_before(peers)
                memory.store(own_tiles, index, tile)
                memory.store(ranks, index, rank)
            return following

        unrolled(config.chunk // step, rank_next, prefetch(0))

    keys = _numbers(points.count, tiles.count), _numbers(points.count, config.chunk)
    inputs, out = (points._replace(weights=None),), (*keys, jnp.zeros(table, jnp.int32))
    return grid.run(rank_samples, inputs, out, threads=images * chunks * groups * WARP)


def _plan(config: Listing, counts: Array, samples: int, part: int) -> Any:
    """The last fields of `Lists`; and in place of each count, the sum of its bin's before it."""
    bins, vectors = counts.shape[:3], counts.shape[3] // _COUNTS
    planes = math.prod(bins[1:])

    def plan_bins(block: Array, warpgroup: Array, out: tuple[Ref, Ref, Ref, Ref]) -> None:
        records, owners, taken, counts = out
        number, lane = warp.index(block * config.warpgroups + warpgroup), warp.lane()
        exists, (_, plane) = number < math.prod(bins), split_index(number, planes)

        def add_up(i: Index, length: Array) -> Array:
            vector = i * WARP + lane
            index = masked(number * vectors + vector, exists & (vector < vectors))
            *own, total = starts(registers.unpack(memory.load(counts, index, _COUNTS)))
            before, total = warp.prefix_sum(total)
            memory.store(counts, index, registers.pack([length + before + n for n in own]))
            return length + total

        def take(counter: Array, amount: Array) -> Array:
            """Where a range is does not change a sum, so bins take theirs in any order."""
            first = memory.fetch_add(taken, counter, amount, (lane == 0) & (amount > 0))
            return warp.shuffle(first, 0)

        def claim(i: Array, _: None) -> None:
            own = i * WARP + lane
            memory.store(owners, bin.first_part + own, number, where=own < parts)

        length = unrolled(cdiv(vectors, WARP), add_up, registers.zeros(dtype=jnp.int32))
        parts, _ = split_index(jnp.maximum(length - 1, 0), part)
        bin = BinList(
            plane * samples + take(1 + plane, length), length, take(0 * plane, parts), parts
        )
        memory.store(records, number, registers.pack(bin), where=exists & (lane == 0))
        loop(warp.iterations(parts, WARP), claim, None)

    out = (
        Spec((*bins, len(BinList._fields)), jnp.int32),
        Spec((most_parts(planes, samples, part),), jnp.int32),
        jnp.zeros(1 + planes, jnp.int32),
        counts,
    )
    blocks = cdiv(math.prod(bins), config.warpgroups * warp.IN_A_WARPGROUP)
    return grid.run_blocks(plan_bins, (), out, blocks=blocks, warpgroups=config.warpgroups)


def most_parts(planes: int, samples: int, part: int) -> int:
    """Extra ones. An array of them is never empty."""
    return max(planes * ((samples - 1) // part), 1)


def _numbers(count: int, most: int) -> Spec:
    return Spec((count,), jnp.uint16 if most < 2**16 else jnp.int32)
