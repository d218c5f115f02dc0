"""Shared memory for `lockstep`, in which a missing barrier is an error.

Threads that are in step would get the right answer without one. So each element remembers who last
wrote it and read it, and how many barriers that thread had passed.
"""

import jax
import numpy as np
from jax.core import ShapedArray

from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from tests.interpreter.evaluate import access_p
from tests.interpreter.lockstep import add_in_turn, poison


def load(ref, index, where, offset=0):
    def function(memory, active, index, where):
        array, place, where = _access(memory, ref, index, where & active, "read")
        values = np.zeros((*where.shape, *ref.shape[1:]), ref.dtype)
        values[where] = array[place]
        return [np.moveaxis(values, 1, -1)]

    types = (ShapedArray((WARPGROUP, *ref.shape[1:]), ref.dtype),)
    return access_p.bind(index + offset, where, function=function, types=types)[0]


def store(ref, index, values, where, offset=0):
    def function(memory, active, index, values, where):
        array, place, where = _access(memory, ref, index, where & active, "write")
        assert len(np.unique(place)) == len(place), "A race: two threads write one element."
        values = np.broadcast_to(np.moveaxis(values, -1, 1), (*where.shape, *ref.shape[1:]))
        array[place] = values[where]
        return []

    access_p.bind(index + offset, values.astype(ref.dtype), where, function=function, types=())


def fetch_add(ref, index, amount, where):
    def function(memory, active, index, amount, where):
        array, place, where = _access(memory, ref, index, where & active, "read")
        return [add_in_turn(array, place, amount, where)]

    return access_p.bind(index, amount, where, function=function, types=(jax.typeof(amount),))[0]


def barrier():
    _count(0)


def sync():
    _count(1)


def _count(kind):
    def function(memory, active):
        _passed(memory, active)[kind] += active
        return []

    access_p.bind(function=function, types=())


def _passed(memory, where):
    """Each warpgroup's barriers, and its warps' `sync`s."""
    return memory.setdefault("passed", np.zeros((2, where.shape[-1]), int))


def _access(memory, ref, index, where, kind):
    """Each warpgroup's copy of a ref, end to end, and the elements that threads `where` name."""
    if ref not in memory:
        count = where.shape[-1] * ref.shape[0]
        memory[ref] = np.full((count, *ref.shape[1:]), poison(ref.dtype), ref.dtype)
        memory[ref, "read"], memory[ref, "write"] = np.full((2, 3, count), -1)
    index, (thread, owners) = np.broadcast_to(index, where.shape)[where], where.nonzero()
    if ((index < 0) | (index >= ref.shape[0])).any():
        raise IndexError(f"A stray access, {index.min()} to {index.max()} of {ref.shape[0]}.")
    place, (barriers, syncs) = owners * ref.shape[0] + index, _passed(memory, where)[:, owners]
    for earlier in ("write", "read")[: 1 + (kind == "write")]:
        other, its_barriers, its_syncs = memory[ref, earlier][:, place]
        synced = (other // WARP == thread // WARP) & (its_syncs < syncs)
        ordered = (other == thread) | (its_barriers < barriers) | synced
        assert ordered.all(), f"A race: a {kind} after another thread's {earlier}."
    memory[ref, kind][:, place] = thread, barriers, syncs
    return memory[ref], place, where
