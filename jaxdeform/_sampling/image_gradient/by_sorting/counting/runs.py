"""A zone's runs, one in each chunk, as a single list that a block can index."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxdeform._mosaic import memory, registers, shared_memory
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._sampling.image_gradient.by_sorting.counting.counters import Counters
from jaxdeform._shapes.indexing import cdiv, ravel, starts, total


@dataclasses.dataclass(frozen=True)
class Runs:
    """The refs have a number for each chunk, and then for empty runs, up to a power of two."""

    firsts: Ref  # where each run starts in the list
    shifts: Ref  # from there, to where it starts among the plane's keys

    @staticmethod
    def arrays(chunks: int) -> list[Any]:
        """The types of the refs."""
        return [shared_memory.array(pl.next_power_of_2(chunks), jnp.int32)] * 2

    def load(
        self, extents: Ref, plane: Array, zone: Array, chunk: int, counters: Counters
    ) -> tuple[Array, Array]:
        """Fills the refs. Returns how many samples the plane has before the zone, and in it.

        The first is the sum of where the runs start in their chunks. So no block needs another's
        counts, and there is nothing to clear or to add up between the kernels.
        """
        slots, table = self.firsts.shape[0], extents.shape[:3]
        each = cdiv(slots, WARPGROUP)
        own = [registers.thread_index() * each + j for j in range(each)]
        pairs = [
            memory.load(extents, ravel((plane, run, zone), table), 2, where=run < table[1])
            for run in own
        ]
        firsts, ends = ([registers.unpack(p)[k].astype(jnp.int32) for p in pairs] for k in (0, 1))
        *offsets, length = starts([end - first for first, end in zip(firsts, ends, strict=True)])
        before, length = counters.prefix_sum(length)
        for run, first, offset in zip(own, firsts, offsets, strict=True):
            position = before + offset
            shared_memory.store(self.firsts, run, position, run < slots)
            shared_memory.store(self.shifts, run, run * chunk + first - position, run < slots)
        shared_memory.barrier()
        return counters.prefix_sum(total(firsts))[1], length

    def find(self, positions: Sequence[Array]) -> list[Array]:
        """Where these positions of the list are among the plane's keys, by bisection."""
        runs = [registers.zeros(dtype=jnp.int32)] * len(positions)
        for bit in reversed(range(self.firsts.shape[0].bit_length() - 1)):
            later = [run + (1 << bit) for run in runs]
            firsts = [shared_memory.load(self.firsts, run, registers.always()) for run in later]
            steps = zip(firsts, positions, later, runs, strict=True)
            runs = [jnp.where(first <= position, a, b) for first, position, a, b in steps]
        shifts = [shared_memory.load(self.shifts, run, registers.always()) for run in runs]
        return [position + shift for position, shift in zip(positions, shifts, strict=True)]
