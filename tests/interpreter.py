"""Runs the kernels' real bodies on a CPU, by swapping `lanes` for its meaning in `jax.numpy`.

Memory that no lane wrote is NaN, and so is a read past an array's end. In a kernel without shared
memory, such a read also spoils every output, even if its value is thrown away.
"""

import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # public from JAX 0.11
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._kernels import lanes, tiles
from jaxdeform._runtime import launch as _launch

real_grid = lanes.grid
real_obstacle = _launch.obstacle
_traced = threading.local()  # refs that the interpreter adds to the kernel being traced
# Pallas's GPU interpreter has one memory for the process, and XLA may start two callbacks at once.
_one_at_a_time = threading.Lock()


def install(monkeypatch):
    for module, functions in MEANINGS.items():
        for function in functions:
            monkeypatch.setattr(module, function.__name__, function)
    monkeypatch.setattr(_launch, "obstacle", lambda _, dtypes: real_obstacle("cuda", dtypes))


def grid(body, name, types, blocks, warpgroups, scratch):
    if scratch:
        return _grid_with_shared_memory(body, name, types, blocks, warpgroups, scratch)

    # Pallas's generic interpreter is enough without shared memory, and is many times faster.
    def numbered(*refs):
        *refs, _traced.strays = refs
        body(pl.program_id(0), pl.program_id(1), *refs)

    def run(*arrays):
        flagged = *types, jax.ShapeDtypeStruct((lanes.WARPGROUP, 1), jnp.float32)
        kernel = pl.pallas_call(numbered, flagged, grid=(blocks, warpgroups), interpret=True)
        *outputs, strays = kernel(*arrays)
        return [jnp.where((strays == 1).any(), poison(out.dtype), out) for out in outputs]

    return run


def _grid_with_shared_memory(body, name, types, blocks, warpgroups, scratch):
    # `put` rewrites a whole array, so warpgroups, which run at once, each get outputs of their own.
    def apart(block, warpgroup, *refs):
        *refs, first, second = refs
        # Shared memory stands in for the accumulators' registers.
        _traced.accumulators, _traced.strays = [first.at[warpgroup], second.at[warpgroup]], None
        end = len(refs) - len(scratch)
        start = end - len(types)
        own = [ref.at[warpgroup] for ref in refs[start:end]]
        body(block, warpgroup, *refs[:start], *own, *refs[end:])

    copies = tuple(t.update(shape=(warpgroups, *t.shape)) for t in types)
    more = [*scratch, *[plgpu.SMEM((warpgroups, 64, 256), jnp.float32)] * 2]
    kernel = jax.jit(real_grid(apart, name, copies, blocks, warpgroups, more, InterpretGPUParams()))

    def alone(*arrays):
        with _one_at_a_time:
            return jax.block_until_ready(kernel(*arrays))

    def run(*arrays):
        # The callback hides the GPU interpreter's ordered effects.
        outputs = jax.pure_callback(alone, copies, *arrays)
        return [jnp.nanmax(output, axis=0) for output in outputs]

    return run


def zeroed_grid(body, name, types, blocks, warpgroups):
    plain = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]

    def clearing(block, warpgroup, *refs):
        for ref in refs[-sum(isinstance(t, lanes.Zeros) for t in types) :]:
            ref[...] = jnp.where(block + warpgroup == 0, 0, ref[...])
        body(block, warpgroup, *refs)

    return grid(clearing, name, plain, blocks, warpgroups, ())


def poison(dtype):
    return jnp.nan if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).max


def iota():
    return lax.iota(jnp.int32, lanes.WARPGROUP)


def zeros(width=None, dtype=jnp.float32):
    return jnp.zeros((lanes.WARPGROUP, width) if width else lanes.WARPGROUP, dtype)


def _places(at, shift, where, rows):
    """Where each lane goes, and whether it goes astray."""
    active = at >= 0 if where is None else where
    return at + shift, active, active & ((at + shift < 0) | (at + shift >= len(rows)))


def take(ref, at, width=None, *, shift=0, where=None, prefetch=True):
    rows = ref[...].reshape(-1, width or 1)
    at, active, astray = (a[:, None] for a in _places(at, shift, where, rows))
    if _traced.strays is not None:
        _traced.strays[...] = jnp.where(astray, 1, _traced.strays[...])
    values = jnp.take(rows, at[:, 0], axis=0, mode="clip")
    values = jnp.where(astray, poison(ref.dtype), jnp.where(active, values, 0))
    return values if width else values[:, 0]


def put(ref, at, values, *, shift=0, where=None, streaming=False):
    values = values.reshape(lanes.WARPGROUP, -1).astype(ref.dtype)
    rows = ref[...].reshape(-1, values.shape[1])
    at, active, astray = _places(at, shift, where, rows)
    rows = rows.at[jnp.where(active, at, len(rows))].set(values, mode="drop")
    ref[...] = jnp.where(astray.any(), poison(ref.dtype), rows).reshape(ref.shape)


def add(ref, at, values):
    rows = ref[...].reshape(-1, values.shape[1])
    rows = rows.at[at].add(values, mode="drop", wrap_negative_indices=False)
    ref[...] = jnp.where(at.max() >= len(rows), jnp.nan, rows).reshape(ref.shape)


def set_bits(ref, at, bits, where):
    places = jnp.arange(ref.size).reshape(ref.shape)

    def one(lane, words):
        return words | jnp.where(where[lane] & (places == at[lane]), bits[lane], 0)

    astray = where & ((at < 0) | (at >= ref.size))
    ref[...] = jnp.where(astray.any(), -1, lax.fori_loop(0, lanes.WARPGROUP, one, ref[...]))


def count_bits(words):
    return lax.population_count(words)


def sum_in_slots(slots, width, body):
    def scoped(ref):
        ref[...] = jnp.zeros(ref.shape)
        body(ref)
        return list(jnp.unstack(ref[...]))

    return pl.run_scoped(scoped, pl.ANY((slots, lanes.WARPGROUP, width), jnp.float32))


def add_to_slot(ref, slot, values, factor, where):
    add(ref, jnp.where(where, slot * lanes.WARPGROUP + iota(), -1), values * factor[:, None])


def widen(values):
    return values.astype(jnp.float32)


def pack(numbers):
    return jnp.stack(numbers, axis=1)


def unpack(values):
    return list(jnp.unstack(values, axis=1))


def share(values, member, team):
    if jnp.ndim(member):
        return values[iota() // team * team + member]
    teams = values.reshape(-1, team, *values.shape[1:])
    chosen = lax.dynamic_index_in_dim(teams, member, axis=1)
    return jnp.broadcast_to(chosen, teams.shape).reshape(values.shape)


def swap(values, bits):
    return values.reshape(-1, 2, bits)[:, ::-1].reshape(values.shape)


def longest(counts):
    return counts.max()


def choose(where, a, b):
    return jnp.where(where[:, None], a, b)


# The axes of a tile's slots are h, r, warp, quad, member and channel.
def join(slots):
    tile = jnp.stack(slots).reshape(-1, 2, 4, 8, 4, 8).transpose(2, 1, 3, 0, 4, 5)
    return tiles.interleave(tile.reshape(64, -1), 1)


def split(tile):
    slots = tiles.interleave(tile, 1).reshape(4, 2, 8, -1, 4, 8).transpose(3, 1, 0, 2, 4, 5)
    return list(jnp.unstack(slots.reshape(-1, lanes.WARPGROUP, 8)))


def with_accumulator(columns, body):
    ref = _traced.accumulators.pop().at[:, :columns]
    ref[...] = jnp.zeros(ref.shape)
    return body(ref)


def multiply(accumulator, a, b, transpose=""):
    a, b = widen(a[...]), widen(b[...])
    accumulator[...] += (a.T if transpose == "a" else a) @ (b.T if transpose == "b" else b)


MEANINGS = {
    lanes: (
        *(grid, zeroed_grid, iota, zeros, take, put, add, widen, pack, unpack),
        *(choose, share, swap, longest, set_bits, count_bits, sum_in_slots, add_to_slot),
    ),
    tiles: (join, split, with_accumulator, multiply),
}


def make_opaque(monkeypatch):
    """Hides each pass in a callback, as a GPU kernel is hidden from JAX and XLA.

    A pass is then also compiled only once for its shapes, whatever program it is part of.
    """
    real_kernels = _launch.Launch._kernels

    def opaque(launch, *arrays):
        plain = dataclasses.replace(launch, mapped_axes=0)
        types = _launch._abstract_eval(*map(jax.typeof, arrays), launch=plain)
        flat = [
            a if launch.is_weight(i) else lax.collapse(a[None], 0, launch.batch_axes + 1)
            for i, a in enumerate(arrays)
        ]
        key = dataclasses.replace(plain, batch_axes=1), *((a.shape, a.dtype) for a in flat)
        if key not in _compiled:
            shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in flat]
            _compiled[key] = (
                jax.jit(functools.partial(real_kernels, key[0])).lower(*shapes).compile()
            )

        def call(*flat):
            results = _compiled[key](*map(np.asarray, flat))
            return [np.reshape(r, t.shape) for r, t in zip(results, types, strict=True)]

        return jax.pure_callback(
            call, [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types], *flat
        )

    monkeypatch.setattr(_launch.Launch, "_kernels", opaque)


_compiled = {}
