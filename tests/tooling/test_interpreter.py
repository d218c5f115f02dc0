"""The interpreter shows the faults that the other tests count on it to show."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdeform._mosaic import grid, memory, registers, shared_memory, warp
from tests.support.harness import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="would go astray for real")


def copy(thread, x, out):
    memory.store(out, thread, memory.load(x, thread))


def unused_read_past_the_end(thread, x, out):
    memory.load(x, thread + 1)
    copy(thread, x, out)


def write_past_the_end(thread, x, out):
    copy(thread, x, out)
    memory.store(out, thread, registers.zeros(), offset=1, where=thread == 127)


def missed_write(thread, x, out):
    memory.store(out, thread, memory.load(x, thread), where=thread > 0)


def run(body):
    x = jnp.arange(128.0)
    return np.asarray(grid.run(body, (x,), jax.ShapeDtypeStruct.like(x), threads=128))


@pytest.mark.parametrize(("body", "first"), [(copy, 0), (missed_write, np.nan)])
def test_what_no_thread_wrote_is_nan(body, first, kernels):
    np.testing.assert_array_equal(run(body), [first, *range(1, 128)])


@pytest.mark.parametrize("body", [unused_read_past_the_end, write_past_the_end])
def test_a_stray_access_is_an_error(body, kernels):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="A stray access"):
        run(body)


@pytest.mark.parametrize(
    ("distance", "wait", "races"),
    [
        *[(1, None, True), (32, "sync", True), (128, "barrier", True)],
        *[(1, "sync", False), (32, "barrier", False), (128, "block_barrier", False)],
    ],
)
def test_a_missing_barrier_is_an_error(distance, wait, races, kernels):
    def exchange(block, warpgroup, x, out, shared):
        thread = 128 * warpgroup + registers.thread_index()
        shared_memory.store(shared, thread, memory.load(x, thread), thread >= 0)
        if wait:
            getattr(warp if wait == "sync" else shared_memory, wait)()
        memory.store(out, thread, shared_memory.load(shared, thread ^ distance, thread >= 0))

    x, scratch = jnp.arange(256.0), [shared_memory.array(256, jnp.float32)]
    errors = jax.errors.JaxRuntimeError, ValueError
    with pytest.raises(errors, match="A race") if races else contextlib.nullcontext():
        y = grid.run_blocks(
            exchange, (x,), jax.ShapeDtypeStruct.like(x), blocks=1, warpgroups=2, scratch=scratch
        )
        np.testing.assert_array_equal(y, np.arange(256) ^ distance)
