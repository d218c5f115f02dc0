"""Runs a kernel with barriers and matrix products in Pallas's GPU interpreter.

A load from outside an array gives NaN, and a store there spoils the whole array.
"""

import threading

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # public from JAX 0.11
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._mosaic import grid, wgmma
from jaxdeform._mosaic.ptx import WARPGROUP
from tests.interpreter.lockstep import poison

_mosaic_kernel = grid.kernel
_traced = threading.local()  # refs that the interpreter adds to the kernel being traced
# Pallas's GPU interpreter has one memory for the process, and XLA may start two callbacks at once.
_one_at_a_time = threading.Lock()


def kernel(body, name, types, blocks, warpgroups, scratch):
    # `store` rewrites a whole array, so warpgroups, which run at once, each get their own outputs.
    def separate(block, warpgroup, *refs):
        *refs, first, second = refs
        # Shared memory stands in for the accumulators' registers.
        _traced.accumulators = [first.at[warpgroup], second.at[warpgroup]]
        end = len(refs) - len(scratch)
        start = end - len(types)
        own = [ref.at[warpgroup] for ref in refs[start:end]]
        body(block, warpgroup, *refs[:start], *own, *refs[end:])

    copies = tuple(t.update(shape=(warpgroups, *t.shape)) for t in types)
    more = [*scratch, *[plgpu.SMEM((warpgroups, 64, 256), jnp.float32)] * 2]
    params = InterpretGPUParams()
    call = jax.jit(_mosaic_kernel(separate, name, copies, blocks, warpgroups, more, params))

    def alone(*arrays):
        with _one_at_a_time:
            return jax.block_until_ready(call(*arrays))

    def run(*arrays):
        # The callback hides the GPU interpreter's ordered effects.
        outputs = jax.pure_callback(alone, copies, *arrays)
        return [jnp.nanmax(output, axis=0) for output in outputs]

    return run


def _locate(index, offset, where, rows):
    """Where each thread goes, and whether it goes astray."""
    active, index = index >= 0 if where is None else where, index + offset
    return index, active, active & ((index < 0) | (index >= len(rows)))


def load(ref, index, width=None, *, offset=0, where=None, prefetch=True):
    rows = ref[...].reshape(-1, width or 1)
    index, active, astray = _locate(index, offset, where, rows)
    values = jnp.where(active[:, None], jnp.take(rows, index, axis=0, mode="clip"), 0)
    values = jnp.where(astray[:, None], poison(ref.dtype), values)
    return values if width else values[:, 0]


def store(ref, index, values, *, offset=0, where=None, streaming=False):
    values = values.reshape(WARPGROUP, -1).astype(ref.dtype)
    rows = ref[...].reshape(-1, values.shape[1])
    index, active, astray = _locate(index, offset, where, rows)
    rows = rows.at[jnp.where(active, index, len(rows))].set(values, mode="drop")
    ref[...] = jnp.where(astray.any(), poison(ref.dtype), rows).reshape(ref.shape)


# The axes of a tile's fragments are h, r, warp, quad, lane and channel.
def join(fragments):
    tile = jnp.stack(fragments).reshape(-1, 2, 4, 8, 4, 8).transpose(2, 1, 3, 0, 4, 5)
    return wgmma.interleave(tile.reshape(64, -1), 1)


def split(tile):
    fragments = wgmma.interleave(tile, 1).reshape(4, 2, 8, -1, 4, 8).transpose(3, 1, 0, 2, 4, 5)
    return list(jnp.unstack(fragments.reshape(-1, WARPGROUP, 8)))


def with_accumulator(columns, body):
    ref = _traced.accumulators.pop().at[:, :columns]
    ref[...] = jnp.zeros(ref.shape)
    return body(ref)


def multiply(accumulator, a, b, transpose=""):
    a, b = a[...].astype(jnp.float32), b[...].astype(jnp.float32)
    accumulator[...] += (a.T if transpose == "a" else a) @ (b.T if transpose == "b" else b)
