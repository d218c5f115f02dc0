"""Runs a kernel that has no barriers in NumPy, with all of its threads in step.

An access outside an array is an `IndexError`, even if its value is thrown away.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxdeform._mosaic.grid import Zeros
from jaxdeform._mosaic.ptx import WARPGROUP
from tests.interpreter.evaluate import access_p, evaluate


@dataclasses.dataclass(frozen=True, eq=False)
class Ref:
    shape: tuple
    dtype: np.dtype


def kernel(body, types, blocks, warpgroups):
    def run(*arrays):
        inputs, outputs = (
            [Ref(a.shape, jnp.dtype(a.dtype)) for a in some] for some in (arrays, types)
        )
        jaxpr = jax.make_jaxpr(lambda *place: body(*place, *inputs, *outputs))(*np.int32([0, 0]))

        def in_numpy(*arrays):
            memory = dict(zip(inputs, map(np.asarray, arrays), strict=True))
            for ref, t in zip(outputs, types, strict=True):
                start = 0 if isinstance(t, Zeros) else poison(ref.dtype)
                memory[ref] = np.full(ref.shape, start, ref.dtype)
            places = np.indices((blocks, warpgroups), np.int32).reshape(2, -1)
            with np.errstate(all="ignore"):
                evaluate(jaxpr, places, memory, np.ones(blocks * warpgroups, bool))
            return [memory[ref] for ref in outputs]

        results = [jax.ShapeDtypeStruct(ref.shape, ref.dtype) for ref in outputs]
        return jax.pure_callback(in_numpy, results, *arrays)

    return run


def poison(dtype):
    return jnp.nan if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).max


def load(ref, index, width=None, *, offset=0, where=None, prefetch=True):
    def function(memory, active, index, where):
        rows, index, where = _locate(memory[ref], width or 1, index, offset, where & active)
        values = np.zeros((*where.shape, width or 1), ref.dtype)
        values[where] = rows[index]
        return [values.swapaxes(1, 2) if width else values[..., 0]]

    types = (ShapedArray((WARPGROUP, width) if width else (WARPGROUP,), ref.dtype),)
    where = index >= 0 if where is None else where
    return access_p.bind(index, where, function=function, types=types)[0]


def store(ref, index, values, *, offset=0, where=None, streaming=False):
    where = index >= 0 if where is None else where
    _write(np.ndarray.__setitem__, ref, index, offset, values.astype(ref.dtype), where)


def atomic_add(ref, index, values):
    _write(np.add.at, ref, index, 0, values, index >= 0)


def atomic_or(ref, index, bits, where):
    _write(np.bitwise_or.at, ref, index, 0, bits, where)


def with_accumulators(count, width, body):
    ref = Ref((count, WARPGROUP, width), jnp.float32)

    def clear(memory, active):
        memory[ref] = np.zeros((*ref.shape, len(active)), ref.dtype)
        return []

    access_p.bind(function=clear, types=())
    body(ref)
    types = (ShapedArray(ref.shape[1:], ref.dtype),) * count
    return access_p.bind(function=lambda memory, _: list(memory[ref]), types=types)


def accumulate(ref, index, values, factor, where):
    def function(memory, active, index, values, factor, where):
        where = where & active
        threads, warpgroups = where.nonzero()
        index = np.broadcast_to(index, where.shape)[where]
        assert (index >= 0).all()
        memory[ref][index, threads, :, warpgroups] += _of_threads(values * factor[:, None], where)
        return []

    access_p.bind(index, values, factor, where, function=function, types=())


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
