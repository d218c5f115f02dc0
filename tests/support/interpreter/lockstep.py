"""Runs a kernel in NumPy, with all of its threads in step.

An access outside an array is an `IndexError`, even if its value is thrown away.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from tests.support.interpreter.evaluate import access_p, evaluate


@dataclasses.dataclass(frozen=True, eq=False)
class Ref:
    shape: tuple
    dtype: np.dtype
    sharers: int = 1  # the warpgroups that have one copy of it, in shared memory
    arrivals: int = 0  # if it is barriers

    @property
    def at(self):
        """`ref.at[warpgroup]`. Each warpgroup gets a copy of its own."""
        return _Copies(Ref(self.shape[1:], self.dtype))


@dataclasses.dataclass
class _Copies:
    ref: Ref

    def __getitem__(self, warpgroup):
        return self.ref


def _in_shared_memory(item, warpgroups):
    if isinstance(item, list | plgpu.RefUnion):
        return [_in_shared_memory(part, warpgroups) for part in getattr(item, "refs", item)]
    if isinstance(item, plgpu.Barrier):
        return Ref((np.prod(item.num_barriers),), None, warpgroups, item.num_arrivals)
    return Ref(item.shape, jnp.dtype(item.dtype), warpgroups)


def kernel(body, types, blocks, warpgroups, scratch):
    def run(arrays, in_place):
        inputs, fresh, changed = (
            [Ref(a.shape, jnp.dtype(a.dtype)) for a in some] for some in (arrays, types, in_place)
        )
        shared = [_in_shared_memory(item, warpgroups) for item in scratch]
        refs = *inputs, *fresh, *changed, *shared
        jaxpr = jax.make_jaxpr(lambda *place: body(*place, *refs))(*np.int32([0, 0]))

        def in_numpy(*arrays):
            memory = dict(zip(inputs + changed, map(np.array, arrays), strict=True))
            memory.update({ref: np.full(ref.shape, poison(ref.dtype), ref.dtype) for ref in fresh})
            places = np.indices((blocks, warpgroups), np.int32).reshape(2, -1)
            with np.errstate(all="ignore"):
                evaluate(jaxpr, places, memory, np.ones(blocks * warpgroups, bool))
            return [memory[ref] for ref in fresh + changed]

        results = [jax.ShapeDtypeStruct(ref.shape, ref.dtype) for ref in fresh + changed]
        return jax.pure_callback(in_numpy, results, *arrays, *in_place)

    return run


def poison(dtype):
    return jnp.nan if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).max


def load(ref, index, width=None, *, offset=0, where=None, prefetch=True):
    def function(memory, active, index, where):
        rows, index, where = _locate(memory[ref], width or 1, index, 0, where & active)
        values = np.zeros((*where.shape, width or 1), ref.dtype)
        values[where] = rows[index]
        return [values.swapaxes(1, 2) if width else values[..., 0]]

    types = (ShapedArray((WARPGROUP, width) if width else (WARPGROUP,), ref.dtype),)
    where = index >= 0 if where is None else where
    return access_p.bind(index + offset, where, function=function, types=types)[0]


def store(ref, index, values, *, offset=0, where=None, streaming=False):
    where = index >= 0 if where is None else where
    _write(np.ndarray.__setitem__, ref, index, offset, values.astype(ref.dtype), where)


def prefetch(ref, index, width):
    load(ref, index, width)


def atomic_add(ref, index, amount, where):
    _write(np.add.at, ref, index, 0, amount, where)


def fetch_add(ref, index, amount, where):
    def function(memory, active, index, amount, where):
        rows, index, where = _locate(memory[ref], 1, index, 0, where & active)
        return [add_in_turn(rows[:, 0], index, amount, where)]

    return access_p.bind(index, amount, where, function=function, types=(jax.typeof(amount),))[0]


def add_in_turn(numbers, index, amount, where):
    """Threads go in a new order each time, as they may on a GPU, so no result can rest on that."""
    amount, before = np.broadcast_to(amount, where.shape)[where], np.zeros(len(index), np.int32)
    for i in np.random.default_rng().permutation(len(index)):
        before[i] = numbers[index[i]]
        numbers[index[i]] += amount[i]
    results = np.zeros(where.shape, np.int32)
    results[where] = before
    return results


def ballot(condition):
    return _lanes(lambda warps: warps[:, None], condition)


def running_sum(counts):
    def function(memory, active, counts):
        warps = counts.reshape(-1, WARP, counts.shape[-1])
        return [warps.cumsum(1, dtype=np.int32).reshape(counts.shape)]

    return access_p.bind(counts, function=function, types=(jax.typeof(counts),))[0]


def match(key):
    return _lanes(lambda warps: warps[:, None] == warps[:, :, None], key)


def _lanes(chosen, values):
    """As bits, from `chosen((warps, lanes, warpgroups))`, which has an axis more for them."""

    def function(memory, active, values):
        votes = chosen(values.reshape(-1, WARP, values.shape[-1]))
        bits = (votes << np.arange(WARP, dtype=np.int32)[:, None]).sum(2, dtype=np.int32)
        return [np.broadcast_to(bits, (len(bits), WARP, bits.shape[-1])).reshape(WARPGROUP, -1)]

    return access_p.bind(values, function=function, types=(ShapedArray((WARPGROUP,), "int32"),))[0]


def _write(combine, ref, index, offset, values, where):
    width = math.prod(values.shape[1:])

    def function(memory, active, index, values, where):
        rows, index, where = _locate(memory[ref], width, index, offset, where & active)
        combine(rows, index, _of_threads(values.reshape(WARPGROUP, width, -1), where))
        return []

    access_p.bind(index, values, where, function=function, types=())


def _locate(array, width, index, offset, where):
    """The array's vectors, and those of them that the threads `where` name."""
    rows, index = array.reshape(-1, width), np.broadcast_to(index, where.shape)[where]
    index = index.astype(np.int64) + offset
    if ((index < 0) | (index >= len(rows))).any():
        raise IndexError(f"A stray access, {index.min()} to {index.max()} of {len(rows)} vectors.")
    return rows, index, where


def _of_threads(vectors, where):
    """`(threads where, width)`, from `(128, width, warpgroups)`."""
    return np.broadcast_to(vectors.swapaxes(1, 2), (*where.shape, vectors.shape[1]))[where]
