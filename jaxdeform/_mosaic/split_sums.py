"""Adds up the sums of neighbouring warpgroups, in a fixed order, through shared memory."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import registers, shared_memory
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.products import Sums
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._shapes.indexing import split_index

_AT_ONCE = 8  # of a thread's pairs. More would take from the L1 cache, which is the same memory.


def scratch(warpgroups: int, splits: int) -> list[Any]:
    count = warpgroups * _AT_ONCE * WARPGROUP
    return [shared_memory.array(count, jnp.float32, 2)] if splits > 1 else []


def add(sums: Sums, scratch: Sequence[Ref], warpgroup: Array, splits: int) -> Sums:
    """The first of each `splits` warpgroups gets their total. The whole block must take part."""
    if splits == 1:
        return sums
    (ref,), sums = scratch, list(sums)
    own = warpgroup * (_AT_ONCE * WARPGROUP) + registers.thread_index()
    is_first = registers.always() & (split_index(warpgroup, splits)[1] == 0)
    for start in range(0, len(sums), _AT_ONCE):
        for k in range(_AT_ONCE):
            shared_memory.store(ref, own, sums[start + k], ~is_first, k * WARPGROUP)
        shared_memory.block_barrier()
        for k in range(_AT_ONCE, splits * _AT_ONCE):
            sums[start + k % _AT_ONCE] += shared_memory.load(ref, own, is_first, k * WARPGROUP)
        shared_memory.block_barrier()
    return sums
