"""Lists the samples of each bin, always in the same order.

    points  (images, queries, groups, points), each with coordinates and a weight
    result  `Lists`

A plane is one group of one image, and each plane has its own bins. This is one pass of a counting
sort, over chunks of a plane's samples. In `rank_samples` a warp owns a chunk, and counts its way
through that: samples lie near their neighbours, so 32 of them take only a few atomics. No other
warp has those counters, so every run gives the same ranks. In `plan_bins` a warp owns a bin, and
adds up its chunks' counts. In `place_samples` a thread owns a sample, and writes its entry.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.indexing import Index, Shape, cdiv, ravel, split_index, starts, unravel

_COUNTS = 4  # in a vector


@dataclasses.dataclass(frozen=True)
class Listing:
    chunk: int  # samples, which are a multiple of `step`
    samples_in_flight: int
    run: int  # the samples in a row that neighbouring lanes take, which divides 32
    warpgroups: int
    tag_bits: int
    ranks_have_bins: bool  # whether a sample's bin fits in one word with its rank and its tag
    words: int  # of an entry: two, if a sample's number and its tag do not fit in one
    width: int  # the entries in a vector. A list is filled up to whole vectors, with no tags.
    part: int  # vectors
    samples: int  # of a plane

    @property
    def most_parts(self) -> int:
        """The extra ones that a plane can have."""
        return (self.samples - 1) // (self.part * self.width)

    @property
    def step(self) -> int:
        """The samples that a warp has in flight."""
        return self.samples_in_flight * WARP

    def dealt(self, thread: Array) -> Array:
        """A thread's sample. A step's runs are dealt out in turn to its sets of 32 threads.

        In a pyramid, each set so gets the samples of one level, which fall into few bins.
        """
        if self.run == WARP:
            return thread
        sets, runs = self.samples_in_flight, WARP // self.run
        step, its_set, run, within = unravel(thread, (-1, sets, runs, self.run))
        return ravel((step, run, its_set, within), (-1, runs, sets, self.run))

    def encode(self, number: Array, tag: Array) -> Array:
        return registers.pack([number << self.tag_bits | tag] if self.words == 1 else [number, tag])

    def decode(self, words: Sequence[Array]) -> list[tuple[Array, Array]]:
        """Each entry's number, and a word whose low bits are its tag."""
        if self.words == 1:
            return [(word >> self.tag_bits, word) for word in words]
        return list(zip(words[::2], words[1::2], strict=True))


class BinList(NamedTuple):
    """So that no warp has too much to do, a long list has extra parts, for other warps."""

    first: Array  # vector of `Lists.entries`
    length: Array
    first_part: Array  # the number of the first of its extra parts
    parts: Array  # how many of those it has


class Lists(NamedTuple):
    """Arrays outside a kernel, and refs inside."""

    entries: Any  # (vectors, width * words): each sample's number in its plane, and its tag
    bins: Any  # (images, groups, bins, 4): the fields of `BinList`
    owners: Any  # (the most extra parts that there can be,): each one's bin. None for no parts.
    taken: Any  # counters: first of the extra parts that there are, then of each plane's vectors

    def bin(self, number: Array) -> BinList:
        return BinList(*registers.unpack(memory.load(self.bins, number, len(BinList._fields))))

    def parts(self) -> Array:
        return memory.load(self.taken, registers.zeros(dtype=jnp.int32))

    def owner(self, part: Array) -> Array:
        """An extra part's bin, masked if there is no such part."""
        exists = part < self.parts()
        return masked(memory.load(self.owners, part, where=exists), exists)


def list_samples(config: Listing, tiles: Tiles, points: Points) -> tuple[Lists, Array]:
    """With a counter at zero for `grid.run_warps`, which so needs no launch of its own."""
    images, queries, groups, taps = points.shape
    samples = queries * taps
    table = images, groups, tiles.bins, cdiv(samples, config.chunk * _COUNTS) * _COUNTS
    own_bins, ranks, counts = _rank(config, tiles, points, table)
    counter, lists, counts = _plan(config, counts, samples)

    def place_samples(
        thread: Array, own_bins: Ref, ranks: Ref, counts: Ref, bins: Ref, out: Ref
    ) -> None:
        sample = config.dealt(thread)
        image, group, number = unravel(sample, (-1, groups, samples))
        load = functools.partial(memory.load, index=sample, where=image < images)
        rank, tag = split_index(load(ranks), 1 << config.tag_bits)
        if config.ranks_have_bins:
            bin, rank = split_index(rank, config.chunk)
        else:
            bin = load(own_bins).astype(jnp.int32)
        chunk, _ = split_index(number, config.chunk)
        first = memory.load(bins, ravel((image, group, bin, 0), bins.shape), where=tag != 0)
        before = memory.load(counts, ravel((image, group, bin, chunk), table), where=tag != 0)
        index = first * config.width + before + rank
        memory.store(out, index, config.encode(number, tag), where=tag != 0)

    entries = grid.run(
        place_samples,
        (own_bins, ranks, counts, lists.bins),
        lists.entries,
        threads=cdiv(points.count, config.step) * config.step,
        warpgroups=config.warpgroups,
        items_per_thread=config.samples_in_flight,
    )
    return lists._replace(entries=entries), counter


def _rank(config: Listing, tiles: Tiles, points: Points, table: Shape) -> Any:
    """Each sample's bin; its rank among its chunk's samples there, and its tag; and the counts."""
    images, queries, groups, taps = points.shape
    samples = queries * taps
    chunks = cdiv(samples, config.chunk)

    def rank_samples(thread: Array, points: Points, out: tuple[Ref, Ref, Ref]) -> None:
        own_bins, ranks, counts = out
        image, chunk, group, lane = unravel(thread, (-1, chunks, groups, WARP))

        def numbers(i: Index) -> list[Array]:
            first = chunk * config.chunk + i * config.step + config.dealt(lane)
            return [first + j * config.run for j in range(config.samples_in_flight)]

        def place(number: Array) -> tuple[Array, ...]:
            query, point = split_index(number, taps)
            return jnp.where(number < samples, image, images), query, group, point

        def prefetch(i: Index) -> list[Any]:
            return [points.load(*place(number)) for number in numbers(i)]

        def count(number: Array, loaded: Any) -> Any:
            """The first lane in each bin counts for all of them. Outside is one bin more."""
            sample = Sample.at(tiles.sampler, points, *place(number), numbers=loaded)
            bin, tag, inside = tiles.locate(sample)
            peers = warp.match(bin := jnp.where(inside, bin, tiles.bins))
            leads = inside & (warp.count_before(peers) == 0)
            counter = ravel((image, group, bin, chunk), table)
            before = memory.fetch_add(counts, counter, registers.popcount(peers), leads)
            warp.sync()
            index = masked((image * groups + group) * samples + number, sample.valid)
            return index, bin, tag, peers, before

        def rank_next(i: Index, loaded: list[Any]) -> list[Any]:
            following = prefetch(i + 1)
            # All the atomics are on their way before any is waited for.
            for index, bin, tag, peers, before in list(map(count, numbers(i), loaded)):
                rank = warp.shuffle(before, warp.first_of(peers)) + warp.count_before(peers)
                if config.ranks_have_bins:
                    rank += bin * config.chunk
                else:
                    memory.store(own_bins, index, bin)
                memory.store(ranks, index, rank << config.tag_bits | tag)
            return following

        unrolled(config.chunk // config.step, rank_next, prefetch(0))

    own_bins = Spec((points.count,), jnp.uint16 if tiles.bins < 2**16 else jnp.int32)
    keys = None if config.ranks_have_bins else own_bins, Spec((points.count,), jnp.int32)
    inputs, out = (points._replace(weights=None),), (*keys, jnp.zeros(table, jnp.int32))
    return grid.run(rank_samples, inputs, out, threads=images * chunks * groups * WARP)


def _plan(config: Listing, counts: Array, samples: int) -> tuple[Array, Lists, Array]:
    """The counter, lists with no entries yet, and the sum of its bin's counts before each."""
    bins, vectors = counts.shape[:3], counts.shape[3] // _COUNTS
    planes = math.prod(bins[:2])
    room = samples // config.width + min(bins[2], samples)  # a plane's vectors
    apart = min(cdiv(bins[2], 8), WARP)  # atomics on one cache line take turns
    most_parts = planes * config.most_parts

    def plan_bins(block: Array, warpgroup: Array, out: Any) -> None:
        tickets, (entries, records, owners, taken), counts = out
        number, lane = warp.index(block * config.warpgroups + warpgroup), warp.lane()
        exists, (plane, _) = number < math.prod(bins), split_index(number, bins[2])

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

        count = unrolled(cdiv(vectors, WARP), add_up, registers.zeros(dtype=jnp.int32))
        length, _ = split_index(count + (config.width - 1), config.width)
        parts, _ = split_index(jnp.maximum(length - 1, 0), config.part)
        bin = BinList(
            plane * room + take((1 + plane) * apart, length), length, take(0 * plane, parts), parts
        )
        memory.store(records, number, registers.pack(bin), where=exists & (lane == 0))
        nothing = registers.zeros(entries.shape[1], jnp.int32)
        memory.store(entries, bin.first + length - 1, nothing, where=(length > 0) & (lane == 0))
        memory.store(tickets, number, number, where=(number == 0) & (lane == 0))
        if most_parts:
            loop(warp.iterations(parts, WARP), claim, None)

    lists = Lists(
        Spec((planes * room, config.width * config.words), jnp.int32),
        Spec((*bins, len(BinList._fields)), jnp.int32),
        Spec((most_parts,), jnp.int32) if most_parts else None,
        jnp.zeros((1 + planes) * apart, jnp.int32),
    )
    blocks = cdiv(math.prod(bins), config.warpgroups * warp.IN_A_WARPGROUP)
    out = Spec((1,), jnp.int32), lists, counts
    return grid.run_blocks(plan_bins, (), out, blocks=blocks, warpgroups=config.warpgroups)
