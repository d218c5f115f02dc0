"""Hands a warp the samples that touch its tile, 32 at a time, and always in the same order.

The warp reads a few lists, most of whose entries may be for other tiles. It keeps its own in shared
memory until it has one for each lane.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import memory, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._sampling.scatter.lists import Listing
from jaxdeform._shapes.indexing import Index, starts

T = TypeVar("T")


class Ranges(NamedTuple):
    """Each of the first few `lanes` has a range of vectors of entries, and the others none."""

    lanes: int
    first: Array
    length: Array
    tag: Array  # the bits that an entry must have


class Rounds(NamedTuple):
    """A round is `add(load(a lane's sample or else 0, whether it has one), sums)`."""

    load: Callable[[Array, Array], Any]
    add: Callable[[Any, Any], Any]
    ahead: bool  # whether the next round loads before this one adds


def array(listing: Listing) -> Any:
    """The type of a block's queues. Each has room for a vector a lane, and what was left over."""
    return shared_memory.array(warp.IN_A_WARPGROUP * WARP * (listing.width + 1), jnp.int32)


def in_rounds(
    listing: Listing, entries: Ref, ranges: Ranges, queues: Ref, rounds: Rounds, sums: T
) -> T:
    bottom, lane = warp.index() * (queues.shape[0] // warp.IN_A_WARPGROUP), warp.lane()
    before, vectors = warp.prefix_sum(ranges.length)

    def fetch(i: Index) -> tuple[Array, Array]:
        """A vector for each lane, from the ranges laid end to end."""
        index, which = i * WARP + lane, 0 * lane
        for later in range(1, ranges.lanes):
            which += (index >= warp.shuffle(before, later)).astype(jnp.int32)
        there = index + warp.shuffle(ranges.first - before, which)
        vector = memory.load(entries, there, entries.shape[1], where=index < vectors)
        return vector, warp.shuffle(ranges.tag, which)

    def take(i: Array, state: Any) -> Any:
        ((vector, wanted), queued, sums), following = state, fetch(i + 1)
        numbers, tags = zip(*listing.decode(registers.unpack(vector)), strict=True)
        hits = [tag & wanted == wanted for tag in tags]
        *own, count = starts([hit.astype(jnp.int32) for hit in hits])
        others, added = warp.prefix_sum(count)
        for number, hit, place in zip(numbers, hits, own, strict=True):
            shared_memory.store(queues, bottom + queued + others + place, number, hit)
        warp.sync()
        queued += added
        left = jnp.where((i + 1) * WARP < vectors, queued & (WARP - 1), 0)

        def load(j: Index) -> Any:
            index = left + j * WARP + lane
            exists = index < queued
            return rounds.load(shared_memory.load(queues, bottom + index, exists), exists)

        count = warp.iterations(queued - left, WARP)
        if rounds.ahead:
            _, sums = loop(count, lambda j, both: (load(j + 1), rounds.add(*both)), (load(0), sums))
        else:
            sums = loop(count, lambda j, sums: rounds.add(load(j), sums), sums)
        warp.sync()
        return following, left, sums

    return loop(warp.iterations(vectors, WARP), take, (fetch(0), 0 * lane, sums))[2]
