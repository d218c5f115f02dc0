"""Runs the kernels' real bodies on a CPU, by swapping `_mosaic`'s instructions for their meanings.

Most kernels run in NumPy, which needs no compiler. Those that wait on barriers run in Pallas's GPU
interpreter, which gives each warpgroup a thread. In both, memory that nobody wrote is NaN.
"""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._mosaic import grid, memory, mma, registers, shared_memory, warp, wgmma
from jaxdeform._runtime import lowering
from tests.interpreter import arithmetic, fragments, hopper, lockstep, shared


def install(monkeypatch):
    for module, functions in _MEANINGS.items():
        for function in functions:
            monkeypatch.setattr(module, function.__name__, function)
    monkeypatch.setattr(lowering, "has_kernels", lambda platform: True)


def kernel(body, name, types, blocks, warpgroups, scratch):
    if any(isinstance(item, plgpu.Barrier) for item in scratch):
        return _named(name, hopper.kernel(body, name, types, blocks, warpgroups, scratch))
    run = lockstep.kernel(body, types, blocks, warpgroups, scratch)
    return _named(name, lambda *arrays: run(arrays, ()))


def kernel_in_place(body, name, types, blocks, warpgroups):
    return _named(name, lockstep.kernel(body, types, blocks, warpgroups, ()))


def _named(name, run):
    run.__name__ = f"{name}_interpreted"  # which `routes.kernel_names` finds in the program
    return jax.jit(run)


def load(ref, *args, **kwargs):
    return (lockstep if isinstance(ref, lockstep.Ref) else hopper).load(ref, *args, **kwargs)


def store(ref, *args, **kwargs):
    return (lockstep if isinstance(ref, lockstep.Ref) else hopper).store(ref, *args, **kwargs)


_MEANINGS = {
    grid: (kernel, kernel_in_place),
    memory: (
        *(load, store, lockstep.prefetch),
        *(lockstep.atomic_or, lockstep.atomic_add, lockstep.fetch_add),
    ),
    mma: (fragments.load, fragments.store, fragments.multiply),
    registers: (
        *(arithmetic.thread_index, arithmetic.zeros, arithmetic.widen, arithmetic.popcount),
        *(arithmetic.pack, arithmetic.unpack, arithmetic.where),
        *(arithmetic.exp2, arithmetic.reciprocal),
    ),
    shared_memory: (
        lockstep.with_accumulators,
        lockstep.accumulate,
        shared.load,
        shared.store,
        shared.fetch_add,
        shared.barrier,
    ),
    warp: (
        arithmetic.shuffle,
        arithmetic.shuffle_xor,
        arithmetic.reduce_max,
        lockstep.ballot,
        lockstep.match,
        shared.sync,
    ),
    wgmma: (hopper.join, hopper.split, hopper.with_accumulator, hopper.multiply),
}
