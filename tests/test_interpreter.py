"""The interpreter shows the faults that the other tests count on it to show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdeform._kernels import lanes
from tests.harness import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="would go astray for real")


def copy(lane, x, out):
    lanes.put(out, lane, lanes.take(x, lane))


def unused_read_past_the_end(lane, x, out):
    lanes.take(x, lane + 1)
    copy(lane, x, out)


def write_past_the_end(lane, x, out):
    copy(lane, x, out)
    lanes.put(out, lane, lanes.zeros(), shift=1, where=lane == 127)


def missed_write(lane, x, out):
    lanes.put(out, lane, lanes.take(x, lane), where=lane > 0)


@pytest.mark.parametrize("body", [copy, unused_read_past_the_end, write_past_the_end, missed_write])
def test_only_a_faulty_kernel_gives_nan(body, kernels):
    x = jnp.arange(128.0)
    y = lanes.run(body, (x,), jax.ShapeDtypeStruct.like(x), lanes=128)
    assert np.isnan(y).any() == (body is not copy)
