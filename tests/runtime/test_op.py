"""An op may take integers and have no gradient. Launches work for any scratch, or none."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxdeform._examples import Example
from jaxdeform._mosaic import grid, memory, registers
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Op, Spec
from tests.conformance import assert_same_as_xla, gradients
from tests.conformance.test_transformations import first_order_programs
from tests.support.harness import kernels_in


class Exceeds(Op):
    """Whether each score is above its integer."""

    name = "exceeds"
    dtypes = "float32", "int32"
    differentiable = False

    def reference(self, scores, bounds):
        return [(scores > bounds).astype(jnp.int32)]

    def select(self, operands, wanted, device):
        return grid.Residency(blocks=2, multiprocessors=1)

    def forward(self, residency, scores, bounds):
        def compare(block, _, scores, bounds, out):
            index = block * 128 + registers.thread_index()
            index = memory.masked(index, index < size)
            above = memory.load(scores, index) > memory.load(bounds, index).astype(jnp.float32)
            memory.store(out, index, above.astype(jnp.int32))

        out, size = Spec(scores.shape, jnp.int32), scores.size
        options = {"blocks": -(-size // 128), "scratch": [], "residency": residency}
        return [grid.run_resident(compare, (scores, bounds), out, **options)]


def exceeds(scores, bounds, implementation=None):
    return call(Exceeds(), implementation, scores.ndim - 1, scores, bounds)[0]


EXAMPLE = Example(exceeds, {"scores": (200,), "bounds": (200,)}, {}, ("bounds",), False)


def test_it_gives_integers_and_stops_the_gradient(implementation):
    arrays = EXAMPLE.arrays((3,))
    want = arrays["scores"] > (arrays["bounds"] > 0)
    assert_array_equal(EXAMPLE(arrays, implementation=implementation), want)
    step = gradients(
        lambda arrays: EXAMPLE(arrays, implementation=implementation) * arrays["scores"]
    )
    slope = want * np.sin(2 * arrays["scores"])
    np.testing.assert_allclose(step(arrays)[1]["scores"], slope, atol=1e-6)


@pytest.mark.parametrize("name", ["scan", "per-example", "nested"])
def test_it_takes_the_conformance_programs(name, kernels):
    assert_same_as_xla(EXAMPLE, *first_order_programs(EXAMPLE)[name])


def test_its_kernels_take_only_the_dtypes_that_it_names():
    types = Spec((2, 8), jnp.float16), Spec((2, 8), jnp.int32)
    with pytest.raises(ValueError, match="they take float32, int32, not float16"):
        kernels_in(lambda *arrays: exceeds(*arrays, "pallas"), *types)
