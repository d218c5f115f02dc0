"""A block sorts a batch of samples into a bucket for each cell, in shared memory.

It is a counting sort, and stable: each warp counts in a row of its own, so no thread's rank depends
on which warp runs first.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import registers, shared_memory, warp
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._shapes.indexing import Index, cdiv, starts


@dataclasses.dataclass(frozen=True)
class SharedBuckets:
    entries: Ref  # (a batch, words), bucket by bucket
    extents: Ref  # (cells, 2): each bucket's first entry and its end
    counts: Ref  # (4 * cells,): each warp's
    taken: Ref  # (1,): the entries that buckets have taken

    @staticmethod
    def arrays(batch: int, words: int, cells: int) -> list[Any]:
        """The types of the refs. A batch has fewer than 2**16 entries."""
        return [
            shared_memory.array(batch, jnp.int32, words),
            shared_memory.array(cells, jnp.uint16, 2),
            shared_memory.array(warp.IN_A_WARPGROUP * cells, jnp.uint16),
            shared_memory.array(1, jnp.int32),
        ]

    @property
    def cells(self) -> int:
        return self.extents.shape[0]

    def sort(self, samples: Sequence[tuple[Array, Array, Array]]) -> None:
        """Of each thread's samples: whether it exists, its cell and its entry."""
        own = warp.index() * self.cells
        zero = registers.zeros(dtype=jnp.int32)

        def clear(i: Index, _: None) -> None:
            cell = i * WARP + warp.lane()
            shared_memory.store(self.counts, own + cell, zero, cell < self.cells)

        unrolled(cdiv(self.cells, WARP), clear, None, unroll=4)
        shared_memory.store(self.taken, zero, zero, registers.thread_index() == 0)
        ranks = [self._rank(exists, own, cell) for exists, cell, _ in samples]
        shared_memory.barrier()
        unrolled(cdiv(self.cells, WARPGROUP), lambda i, _: self._lay_out(i), None)
        shared_memory.barrier()
        for (exists, cell, entry), rank in zip(samples, ranks, strict=True):
            shared_memory.store(self.entries, self._count(own + cell, exists) + rank, entry, exists)
        shared_memory.barrier()

    def extent(self, cell: Array, where: Array) -> list[Array]:
        """A bucket's first entry and its end."""
        extent = shared_memory.load(self.extents, cell, where)
        return [number.astype(jnp.int32) for number in registers.unpack(extent)]

    def _rank(self, exists: Array, own: Array, cell: Array) -> Array:
        """Counts a sample, and says how many of the warp's came before it in its cell."""
        peers = warp.match(cell, (self.cells - 1).bit_length()) & warp.ballot(exists)
        among_peers = warp.count_before(peers)
        warp.sync()
        before = self._count(own + cell, exists)
        warp.sync()
        leads = exists & (among_peers == 0)
        shared_memory.store(self.counts, own + cell, before + registers.popcount(peers), leads)
        return before + among_peers

    def _lay_out(self, i: Index) -> None:
        """Finds room for a bucket, and replaces each warp's count with where its entries go."""
        cell = i * WARPGROUP + registers.thread_index()
        indices, exists = (
            [w * self.cells + cell for w in range(warp.IN_A_WARPGROUP)],
            cell < self.cells,
        )
        *firsts, length = starts([self._count(index, exists) for index in indices])
        first, total = warp.prefix_sum(length)
        # Where a bucket is does not change its sum, so warps take their room in any order.
        room = shared_memory.fetch_add(self.taken, 0 * cell, total, warp.lane() == 0)
        first += warp.shuffle(room, 0)
        for index, before in zip(indices, firsts, strict=True):
            shared_memory.store(self.counts, index, first + before, exists)
        shared_memory.store(self.extents, cell, registers.pack([first, first + length]), exists)

    def _count(self, index: Array, where: Array) -> Array:
        return shared_memory.load(self.counts, index, where).astype(jnp.int32)
