"""The interpreter shows the faults that the other tests count on it to show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdeform._mosaic import grid, memory, registers
from tests.harness import ON_GPU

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
