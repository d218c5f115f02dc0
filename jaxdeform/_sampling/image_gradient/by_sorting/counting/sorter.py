"""A block sorts a zone's samples by cell, or a part of them. A thread owns every 128th.

The block goes through them twice, to count them and to place them, so there may be any number.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from jaxdeform._mosaic import memory, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._sampling.image_gradient.by_sorting.buckets import Buckets, entry_of
from jaxdeform._sampling.image_gradient.by_sorting.counting.chunks import place_of, positions
from jaxdeform._sampling.image_gradient.by_sorting.counting.counters import Counters, Others
from jaxdeform._sampling.image_gradient.by_sorting.counting.runs import Runs
from jaxdeform._sampling.image_gradient.by_sorting.counting.zones import Zones
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, split_index


class Task(NamedTuple):
    """What all blocks have in common."""

    zones: Zones
    sampler: Sampler
    layout: Layout
    width: int  # of the vectors in which rows are counted
    segment: int


@dataclasses.dataclass(frozen=True)
class Sorter:
    """A `start` and an `end` are positions in the list of the zone's runs."""

    task: Task
    in_flight: int  # samples, for each thread
    points: Points
    keys: Ref
    counters: Counters
    runs: Runs
    plane: Array
    zone: Array
    first: Array  # the plane's samples in the zones before
    length: Array

    @property
    def first_entry(self) -> Array:
        return self.plane * self.keys.shape[1] + self.first

    def count(self, start: Index, end: Array) -> None:
        def count_next(i: Array, _: None) -> None:
            for exists, _number, cell in self._load(start, end, i):
                self.counters.count(cell, exists)

        loop(self._iterations(start, end), count_next, None)

    def lay_out(self, out: Buckets, where: Array | bool, others: Others | None = None) -> None:
        """`Counters.lay_out`. The threads `where` store the buckets' bounds."""

        def store(cell: Array, extent: Array) -> None:
            extent = registers.pack([self.first_entry + n for n in registers.unpack(extent)])
            exists = cell < self.task.zones.extent(self.zone)[1]
            memory.store(out.bounds, self._bucket(out, cell), extent, where=exists & where)

        self.counters.lay_out(store, others)

    def place(
        self, start: Index, end: Array, out: Buckets, store: Callable[[Array, Array, Array], None]
    ) -> None:
        """Calls `store(its place in the zone, its entry, whether it exists)` for each sample."""
        task, (image, group) = self.task, split_index(self.plane, self.points.shape[2])

        def place_next(i: Array, _: None) -> None:
            own = self._load(start, end, i)
            places = [place_of(self.points, image, group, n, exists) for exists, n, _ in own]
            loaded = [self.points.load(*place) for place in places]
            indices = [self.counters.take(cell, exists) for exists, _, cell in own]
            for j, (exists, _number, cell) in enumerate(own):
                sample = Sample.at(task.sampler, self.points, *places[j], numbers=loaded[j])
                store(indices[j], entry_of(sample, task.layout, task.width), exists)
                bucket = self._bucket(out, cell)
                out.store_owner(exists, self.first_entry + indices[j], bucket, task.segment)

        loop(self._iterations(start, end), place_next, None)

    def _load(self, start: Index, end: Array, iteration: Array) -> Sequence[tuple[Array, ...]]:
        """Of a thread's next samples: whether it exists, its number and its place in the zone."""
        own = [start + n for n in positions(iteration, self.in_flight)]
        keys = [
            memory.load(self.keys, self.plane * self.keys.shape[1] + index, where=position < end)
            for position, index in zip(own, self.runs.find(own), strict=True)
        ]
        return [(n < end, *self.task.zones.split(key)) for n, key in zip(own, keys, strict=True)]

    def _iterations(self, start: Index, end: Array) -> Array:
        return warp.iterations(end - start, self.in_flight * WARPGROUP)

    def _bucket(self, out: Buckets, cell: Array) -> Array:
        image, group = split_index(self.plane, self.points.shape[2])
        return out.number(image, self.task.zones.extent(self.zone)[0] + cell, group)
