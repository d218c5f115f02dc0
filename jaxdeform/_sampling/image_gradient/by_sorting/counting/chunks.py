"""Sorts each chunk of a plane's samples by zone.

    points  (images, queries, groups, points), each with coordinates
    result  `Chunks`

A block owns a chunk, and a thread every 128th of its samples. Those outside the image are dropped.
The keys are put in order in shared memory, so that their stores are coalesced.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, shared_memory
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.image_gradient.by_sorting.counting.counters import Counters
from jaxdeform._sampling.image_gradient.by_sorting.counting.zones import Zones
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, cdiv, ravel, split_index, unravel


@dataclasses.dataclass(frozen=True)
class Chunking:
    chunk: int  # samples, which are a multiple of 128 times the next, and fewer than 2**16
    samples_in_flight: int

    def scratch(self, zones: Zones) -> list[Any]:
        """Each sample's cell and its key, and the `Counters`."""
        return [shared_memory.array(self.chunk, jnp.int32)] * 2 + Counters.arrays(zones.count)


class Chunks(NamedTuple):
    """Arrays outside a kernel, and refs inside."""

    keys: Any  # (planes, samples): a sample's number in its plane, joined to its place in its zone
    extents: Any  # (planes, chunks, zones, 2): where in its chunk each run starts and ends


def sort_by_zone(config: Chunking, zones: Zones, sampler: Sampler, points: Points) -> Chunks:
    images, queries, groups, taps = points.shape
    samples, in_flight = queries * taps, config.samples_in_flight
    chunks, iterations = cdiv(samples, config.chunk), config.chunk // (in_flight * WARPGROUP)

    def sort_chunks(block: Array, _: Array, points: Points, out: Chunks, *scratch: Ref) -> None:
        (cells, keys), counters = scratch[:2], Counters(*scratch[2:])
        zero = registers.zeros(dtype=jnp.int32)
        # Groups go together, since their coordinates share cache lines.
        image, chunk, group = unravel(block + zero, (-1, chunks, groups))
        plane, first = image * groups + group, chunk * config.chunk

        def count_next(i: Index, _: None) -> None:
            own = positions(i, in_flight)
            places = [place_of(points, image, group, first + n, first + n < samples) for n in own]
            loaded = [points.load(*place) for place in places]
            for position, place, numbers in zip(own, places, loaded, strict=True):
                sample = Sample.at(sampler, points, *place, numbers=numbers)
                cell, inside = sample.stencil.cell()
                cell = masked(zones.locate(cell), sample.valid & inside)
                counters.count(zones.split(cell)[0], cell >= 0)
                shared_memory.store(cells, position, cell, registers.always())

        def store_extent(zone: Array, extent: Array) -> None:
            index = ravel((plane, chunk, zone), out.extents.shape[:3])
            memory.store(out.extents, index, extent, where=zone < zones.count)

        def place_next(i: Index, _: None) -> None:
            for position in positions(i, in_flight):
                zone, cell = zones.split(shared_memory.load(cells, position, registers.always()))
                index, key = counters.take(zone, zone >= 0), zones.join(first + position, cell)
                shared_memory.store(keys, index, key, zone >= 0)

        def write_next(i: Index, _: None) -> None:
            for position in positions(i, in_flight):
                key = shared_memory.load(keys, position, exists := position < length)
                memory.store(out.keys, plane * samples + first + position, key, where=exists)

        counters.clear()
        unrolled(iterations, count_next, None)
        length = counters.lay_out(store_extent)
        unrolled(iterations, place_next, None)
        shared_memory.barrier()
        unrolled(iterations, write_next, None)

    out = Chunks(
        Spec((images * groups, samples), jnp.int32),
        Spec((images * groups, chunks, zones.count, 2), jnp.uint16),
    )
    inputs, blocks = (points._replace(weights=None),), images * chunks * groups
    return grid.run_blocks(sort_chunks, inputs, out, blocks=blocks, scratch=config.scratch(zones))


def positions(iteration: Index, in_flight: int) -> list[Array]:
    """A thread's items, in a list that its block goes through."""
    first = iteration * (in_flight * WARPGROUP) + registers.thread_index()
    return [first + j * WARPGROUP for j in range(in_flight)]


def place_of(
    points: Points, image: Array, group: Array, number: Array, exists: Array
) -> tuple[Array, ...]:
    """For `Points.load`, from a sample's number in its plane."""
    query, point = split_index(number, points.shape[3])
    return jnp.where(exists, image, points.shape[0]), query, group, point
