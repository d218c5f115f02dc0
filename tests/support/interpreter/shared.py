"""Shared memory for `lockstep`, in which a missing barrier is an error.

Threads that are in step would get the right answer without one. So each element remembers who last
wrote it and read it, and how many barriers that thread had passed.
"""

import numpy as np
from jax.core import ShapedArray

from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from tests.support.interpreter import lockstep
from tests.support.interpreter.arithmetic import pack, unpack
from tests.support.interpreter.evaluate import access_p
from tests.support.interpreter.lockstep import poison


def load(ref, index, where, offset=0, width=None):
    if width:
        return pack([load(ref, (index + offset) * width + i, where) for i in range(width)])

    def function(memory, active, index, where):
        array, place, where = _access(memory, ref, index, where & active, "read")
        values = np.zeros((*where.shape, *ref.shape[1:]), ref.dtype)
        values[where] = array[place]
        return [np.moveaxis(values, 1, -1)]

    types = (ShapedArray((WARPGROUP, *ref.shape[1:]), ref.dtype),)
    return access_p.bind(index + offset, where, function=function, types=types)[0]


def store(ref, index, values, where, offset=0):
    if values.ndim > len(ref.shape):
        for i, number in enumerate(unpack(values)):
            store(ref, (index + offset) * values.shape[1] + i, number, where)
        return

    def function(memory, active, index, values, where):
        array, place, where = _access(memory, ref, index, where & active, "write")
        assert len(np.unique(place)) == len(place), "A race: two threads write one element."
        values = np.broadcast_to(np.moveaxis(values, -1, 1), (*where.shape, *ref.shape[1:]))
        array[place] = values[where]
        return []

    access_p.bind(index + offset, values.astype(ref.dtype), where, function=function, types=())


def start_copy(ref, index, source, there, where):
    store(ref, index, lockstep.load(source, there, ref.shape[1], where=where), where)


def finish_copies():
    pass


def sync():
    _count(0)


def barrier():
    _count(1)


def block_barrier():
    _count(2)


def _count(kind):
    def function(memory, active):
        _passed(memory, active)[kind] += active
        return []

    access_p.bind(function=function, types=())


def _passed(memory, where):
    """Each warpgroup's `sync`s, barriers and block barriers."""
    return memory.setdefault("passed", np.zeros((3, where.shape[-1]), int))


def allocate(memory, ref, warpgroups):
    """All the copies of a ref, end to end."""
    if ref not in memory:
        count = warpgroups // ref.sharers * ref.shape[0]
        memory[ref] = np.full((count, *ref.shape[1:]), poison(ref.dtype), ref.dtype)
        memory[ref, "read"], memory[ref, "write"] = np.full((2, 4, count), -1)
    return memory[ref]


def _access(memory, ref, index, where, kind):
    """`allocate`, and the elements that threads `where` name."""
    array = allocate(memory, ref, where.shape[-1])
    index, (thread, owners) = np.broadcast_to(index, where.shape)[where], where.nonzero()
    if ((index < 0) | (index >= ref.shape[0])).any():
        raise IndexError(f"A stray access, {index.min()} to {index.max()} of {ref.shape[0]}.")
    place, passed = owners // ref.sharers * ref.shape[0] + index, _passed(memory, where)[:, owners]
    thread = thread + owners % ref.sharers * WARPGROUP
    for earlier in ("write", "read")[: 1 + (kind == "write")]:
        other, *before = memory[ref, earlier][:, place]
        ordered = (other == thread) | (before[2] < passed[2])
        for k, threads in enumerate((WARP, WARPGROUP)):
            ordered |= (other // threads == thread // threads) & (before[k] < passed[k])
        assert ordered.all(), f"A race: a {kind} after another thread's {earlier}."
    memory[ref, kind][:, place] = thread, *passed
    return array, place, where
