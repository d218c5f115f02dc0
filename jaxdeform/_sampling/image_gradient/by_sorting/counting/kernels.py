"""Sorts each zone's samples by cell, and writes their entries.

    points  (images, queries, groups, points), each with coordinates and a weight
    result  `Buckets`

In `sort_zones` a block owns a zone of a plane. It puts the entries in order in shared memory, as
far as they fit: scattered stores would double its time.

Offsets can crowd any number of samples into one zone. So a crowded zone is left to a block for each
part of it. In `count_parts` those count their own samples, and in `sort_parts` they place them
after those of the parts before.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, when
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.image_gradient.by_sorting.buckets import Buckets
from jaxdeform._sampling.image_gradient.by_sorting.counting.chunks import (
    Chunking,
    sort_by_zone,
)
from jaxdeform._sampling.image_gradient.by_sorting.counting.counters import Counters
from jaxdeform._sampling.image_gradient.by_sorting.counting.runs import Runs
from jaxdeform._sampling.image_gradient.by_sorting.counting.sorter import Sorter, Task
from jaxdeform._sampling.image_gradient.by_sorting.counting.zones import Zones
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Index, cdiv, split_index


@dataclasses.dataclass(frozen=True)
class Parts:
    """A plane has a block for every so many entries, which works only if their zone is crowded."""

    samples: int  # under 2**15, since a zone's first part can have nearly twice as many
    crowd: int  # the most samples that a zone's own block sorts, which are at least a part's
    samples_in_flight: int
    counts_in_flight: int


@dataclasses.dataclass(frozen=True)
class CountingSort(Route):
    name = "counting-sort"

    zones: Zones
    chunking: Chunking
    chunks: int  # the most that a plane has
    samples_in_flight: int
    staged: int  # the entries that shared memory holds
    words: int  # of an entry
    parts: Parts | None

    @property
    def scratch(self) -> list[Any]:
        """The staged entries, which only `sort_zones` has; the `Counters`; and the `Runs`."""
        staged = shared_memory.array(self.staged, jnp.int32, self.words)
        return [staged, *Counters.arrays(2**self.zones.most_bits), *Runs.arrays(self.chunks)]

    @property
    def shared_bytes(self) -> int:
        return max(map(shared_memory.size, (self.chunking.scratch(self.zones), self.scratch)))


def sort_by_counting(
    config: CountingSort, sampler: Sampler, points: Points, layout: Layout, width: int, segment: int
) -> Buckets:
    """Rows are counted in vectors of `width`. Samples outside the image get no entry."""
    zones, parts = config.zones, config.parts
    chunks = sort_by_zone(config.chunking, zones, sampler, points)
    (planes, samples), task = chunks.keys.shape, Task(zones, sampler, layout, width, segment)

    def new_sorter(plane: Array, zone: Array, in_flight: int, inputs: Any, scratch: Any) -> Sorter:
        (points, chunks), counters, runs = inputs, Counters(*scratch[:2]), Runs(*scratch[2:])
        counters.clear()
        extent = runs.load(chunks.extents, plane, zone, config.chunking.chunk, counters)
        return Sorter(task, in_flight, points, chunks.keys, counters, runs, plane, zone, *extent)

    def sort_zones(
        block: Array, _: Array, inputs: Any, out: Any, staged: Ref, *scratch: Ref
    ) -> None:
        plane, zone = split_index(block + registers.zeros(dtype=jnp.int32), zones.count)
        own = new_sorter(plane, zone, config.samples_in_flight, inputs, scratch)
        buckets, part_owners = out
        length = jnp.where(own.length <= parts.crowd, own.length, 0) if parts else own.length

        def store(index: Array, entry: Array, exists: Array) -> None:
            fits = index < config.staged
            shared_memory.store(staged, index, entry, exists & fits)
            memory.store(buckets.entries, own.first_entry + index, entry, where=exists & ~fits)

        def write(index: Array, exists: Array) -> None:
            entry = shared_memory.load(staged, index, exists)
            memory.store(buckets.entries, own.first_entry + index, entry, where=exists)

        own.count(0, length)
        own.lay_out(buckets, True)
        own.place(0, length, buckets, store)
        shared_memory.barrier()
        _for_each(0, jnp.minimum(length, config.staged), write)

        # After a plane's last zone is the room that its samples outside the image have left.
        end = own.first + own.length
        following = jnp.where(zone < zones.count - 1, end, samples)

        def disown(number: Array, exists: Array) -> None:
            memory.store(buckets.owners, number, 0 * number - 1, where=exists)

        first, last = (split_index(plane * samples + n, segment)[0] for n in (end, following))
        _for_each(first, last, disown)
        if parts:

            def claim(part: Array, exists: Array) -> None:
                owner = masked(zone, (own.length > parts.crowd) & (part * parts.samples < end))
                memory.store(part_owners, plane * part_owners.shape[1] + part, owner, where=exists)

            _for_each(_cdiv(own.first, parts.samples), _cdiv(following, parts.samples), claim)

    buckets, inputs = Buckets.types(sampler, points, segment), (points, chunks)
    out = buckets, Spec((planes, cdiv(samples, parts.samples)), jnp.int32) if parts else None
    buckets, part_owners = grid.run_blocks(
        sort_zones, (inputs,), out, blocks=planes * zones.count, scratch=config.scratch
    )
    if not parts:
        return buckets
    return _sort_crowded(parts, zones, new_sorter, inputs, config.scratch[1:], part_owners, buckets)


def _sort_crowded(
    config: Parts,
    zones: Zones,
    new_sorter: Callable[..., Sorter],
    inputs: Any,
    scratch: Sequence[Any],
    owners: Array,
    buckets: Buckets,
) -> Buckets:
    """`owners` is `(planes, parts)`: the zone of each part's first entry, masked unless crowded."""
    (planes, parts), cells = owners.shape, 2**zones.most_bits

    def with_part(block: Array, inputs: Any, owners: Ref, scratch: Any, then: Any) -> None:
        """If this block has a part, counts it and calls `then(sorter, part, start, end)`."""
        block += registers.zeros(dtype=jnp.int32)
        (plane, part), zone = split_index(block, parts), memory.load(owners, block)

        def count() -> None:
            own = new_sorter(plane, zone, config.samples_in_flight, inputs, scratch)
            start = part * config.samples - own.first
            end = jnp.minimum(start + config.samples, own.length)
            start = jnp.where(start >= config.samples, start, 0)  # the first takes all before it
            own.count(start, end)
            then(own, part, start, end)

        when(warp.reduce_max(zone) >= 0, count)

    def count_parts(
        block: Array, _: Array, inputs: Any, owners: Ref, out: Ref, *scratch: Ref
    ) -> None:
        def store(cell: Array, extent: Array) -> None:
            first, end = registers.unpack(extent)
            memory.store(out, block * cells + cell, end - first, where=cell < cells)

        with_part(block, inputs, owners, scratch, lambda own, *_: own.counters.lay_out(store))

    def sort_parts(
        block: Array, _: Array, inputs: Any, owners: Ref, counts: Ref, out: Buckets, *scratch: Ref
    ) -> None:
        def sort(own: Sorter, part: Array, start: Array, end: Array) -> None:
            first, last = (_cdiv(n, config.samples) for n in (own.first, own.first + own.length))

            def others(cell: Array) -> tuple[Array, Array]:
                def add(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                    before, after = sums
                    for j in range(config.counts_in_flight):
                        other = first + i * config.counts_in_flight + j
                        index, exists = (own.plane * parts + other) * cells + cell, other < last
                        count = memory.load(counts, index, where=exists & (cell < cells))
                        before += jnp.where(other < part, count.astype(jnp.int32), 0)
                        after += jnp.where(other > part, count.astype(jnp.int32), 0)
                    return before, after

                iterations = warp.iterations(last - first, config.counts_in_flight)
                return loop(iterations, add, (0 * cell, 0 * cell))

            def store(index: Array, entry: Array, exists: Array) -> None:
                memory.store(out.entries, own.first_entry + index, entry, where=exists)

            own.lay_out(out, part == first, others)
            own.place(start, end, out, store)

        with_part(block, inputs, owners, scratch, sort)

    run = functools.partial(grid.run_blocks, blocks=planes * parts, scratch=scratch)
    counts = run(count_parts, (inputs, owners), Spec((planes, parts, cells), jnp.uint16))
    return run(sort_parts, (inputs, owners, counts), buckets)


def _for_each(start: Index, end: Array, visit: Callable[[Array, Array], None]) -> None:
    """A block calls `visit(n, whether it exists)` for all of `range(start, end)`."""

    def visit_next(i: Array, _: None) -> None:
        n = start + i * WARPGROUP + registers.thread_index()
        visit(n, n < end)

    loop(warp.iterations(end - start, WARPGROUP), visit_next, None)


def _cdiv(count: Array, size: int) -> Array:
    return split_index(count + (size - 1), size)[0]
