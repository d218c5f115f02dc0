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


def array(listing: Listing) -> Any:
    """The type of a block's queues. Each has room for a vector a lane, and what was left over."""
    return shared_memory.array(warp.IN_A_WARPGROUP * WARP * (listing.width + 1), jnp.int32)


def in_rounds(
    listing: Listing,
    entries: Ref,
    ranges: Ranges,
    queues: Ref,
    load: Callable[[Array, Array], Any],
    add: Callable[[Any, T], T],
    sums: T,
) -> T:
    """Calls `add(load(a lane's sample, whether it has one), sums)`. A lane with none gets sample 0.

    It calls `load` a round ahead, so that one round's work hides the wait for the next. Within a
    round, ptxas would put some of the loads off until the others had arrived.
    """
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

        def load_round(j: Index) -> Any:
            index = left + j * WARP + lane
            return load(shared_memory.load(queues, bottom + index, index < queued), index < queued)

        def add_round(j: Array, state: tuple[Any, T]) -> tuple[Any, T]:
            return load_round(j + 1), add(*state)

        _, sums = loop(warp.iterations(queued - left, WARP), add_round, (load_round(0), sums))
        warp.sync()
        return following, left, sums

    return loop(warp.iterations(vectors, WARP), take, (fetch(0), 0 * lane, sums))[2]
