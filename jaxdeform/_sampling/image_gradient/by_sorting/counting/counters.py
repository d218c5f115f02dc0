"""A block's counting sort: it counts its items' keys, lays them out, and gives each item a place.

Each warp counts in a row of its own, so no item's place depends on which warp runs first.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import registers, shared_memory, warp
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._shapes.indexing import Index, cdiv, pick, starts

_WARPS = warp.IN_A_WARPGROUP

# From a key to the room to leave for other blocks' items: before this block's, and after them.
Others = Callable[[Array], tuple[Array, Array]]


@dataclasses.dataclass(frozen=True)
class Counters:
    counts: Ref  # (4 * keys,): each warp's counts, and then where its next items go
    totals: Ref  # (4,): each warp's, in a `prefix_sum`

    @staticmethod
    def arrays(keys: int) -> list[Any]:
        """The types of the refs."""
        return [shared_memory.array(n, jnp.int32) for n in (_WARPS * keys, _WARPS)]

    @property
    def keys(self) -> int:
        return self.counts.shape[0] // _WARPS

    def clear(self) -> None:
        def clear_next(i: Index, _: None) -> None:
            key = i * WARP + warp.lane()
            shared_memory.store(self.counts, self._own(key), 0 * key, key < self.keys)

        unrolled(cdiv(self.keys, WARP), clear_next, None, unroll=2)
        warp.sync()

    def count(self, key: Array, exists: Array) -> None:
        shared_memory.increment(self.counts, self._own(key), exists)

    def lay_out(
        self,
        store: Callable[[Array, Array], None],
        others: Others | None = None,
    ) -> Array:
        """Gives the keys their places in order, and returns how many places that takes.

        Calls `store(key, a vector of its first place and its end)`, for some past the last key too.
        """

        def lay_out_next(i: Index, taken: Array) -> Array:
            key = i * WARPGROUP + registers.thread_index()
            indices, exists = [w * self.keys + key for w in range(_WARPS)], key < self.keys
            *offsets, length = starts([shared_memory.load(self.counts, n, exists) for n in indices])
            before, after = others(key) if others else (0, 0)
            length += before + after
            first, total = self.prefix_sum(length)
            first += taken
            for index, offset in zip(indices, offsets, strict=True):
                shared_memory.store(self.counts, index, first + before + offset, exists)
            store(key, registers.pack([first, first + length]))
            shared_memory.barrier()
            return taken + total

        shared_memory.barrier()
        return unrolled(cdiv(self.keys, WARPGROUP), lay_out_next, registers.zeros(dtype=jnp.int32))

    def take(self, key: Array, exists: Array) -> Array:
        """An item's place. The warp that counted it must ask."""
        bits = max(self.keys - 1, 1).bit_length()
        peers = warp.match(key, bits) & warp.ballot(exists)
        first = shared_memory.load(self.counts, self._own(key), exists)
        before = warp.count_before(peers)
        warp.sync()
        following = first + registers.popcount(peers)
        shared_memory.store(self.counts, self._own(key), following, exists & (before == 0))
        warp.sync()
        return first + before

    def prefix_sum(self, counts: Array) -> tuple[Array, Array]:
        """The sum over the threads before this one, and over all. Put a barrier between calls."""
        before, total = warp.prefix_sum(counts)
        shared_memory.store(self.totals, warp.index(), total, warp.lane() == 0)
        shared_memory.barrier()
        zero = registers.zeros(dtype=jnp.int32)
        *firsts, total = starts(
            [shared_memory.load(self.totals, zero + w, registers.always()) for w in range(_WARPS)]
        )
        return before + pick(warp.index(), range(_WARPS), firsts), total

    def _own(self, key: Array) -> Array:
        return warp.index() * self.keys + key
