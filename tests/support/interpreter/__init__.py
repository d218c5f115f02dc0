"""Runs the kernels' real bodies on a CPU, by swapping `_mosaic`'s instructions for their meanings.

They run in NumPy, which needs no compiler. Memory that nobody wrote is NaN.
"""

import jax

from jaxdeform._mosaic import compat, grid, memory, mma, registers, shared_memory, tma, warp, wgmma
from jaxdeform._runtime import lowering
from tests.support.interpreter import arithmetic, fragments, hopper, lockstep, shared


def install(monkeypatch):
    for module, functions in _MEANINGS.items():
        for function in functions:
            monkeypatch.setattr(module, function.__name__, function)
    monkeypatch.setattr(lowering, "has_kernels", lambda platform: True)
    monkeypatch.setattr(compat, "OLDEST_CAPABILITY", (7, 5))  # no Mosaic runs, so any JAX will do


def kernel(body, name, types, blocks, warpgroups, scratch):
    run = lockstep.kernel(body, types, blocks, warpgroups, scratch)
    return _named(name, lambda *arrays: run(arrays, ()))


def kernel_in_place(body, name, types, blocks, warpgroups, scratch):
    return _named(name, lockstep.kernel(body, types, blocks, warpgroups, scratch))


def _named(name, run):
    run.__name__ = f"{name}_interpreted"  # which `routes.kernel_names` finds in the program
    return jax.jit(run)


_MEANINGS = {
    grid: (kernel, kernel_in_place),
    memory: (
        lockstep.load,
        lockstep.store,
        lockstep.prefetch,
        lockstep.atomic_add,
        lockstep.fetch_add,
    ),
    mma: (
        fragments.load,
        fragments.store,
        fragments.multiply,
        fragments.transpose,
        fragments.multiply_vectors,
    ),
    registers: (
        *(arithmetic.read_thread_index, arithmetic.zeros, arithmetic.widen, arithmetic.popcount),
        *(arithmetic.pack, arithmetic.unpack, arithmetic.where),
        *(arithmetic.exp2, arithmetic.reciprocal, arithmetic.add_scaled),
    ),
    shared_memory: (
        shared.load,
        shared.store,
        shared.barrier,
        *(shared.block_barrier, shared.start_copy, shared.finish_copies),
    ),
    warp: (
        arithmetic.shuffle,
        arithmetic.shuffle_xor,
        *(arithmetic.reduce_max, arithmetic.anywhere),
        lockstep.ballot,
        lockstep.match,
        lockstep.running_sum,
        shared.sync,
    ),
    tma: (hopper.copy, hopper.arrive, hopper.wait),
    wgmma: (hopper.multiply, hopper.fence, hopper.finish),
}
