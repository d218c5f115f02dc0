"""The sum of a dynamic length, on the exponential's series, whose derivatives are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxdeform as jd
from jaxdeform._runtime.series import series
from tests.conformance import gradients
from tests.support.harness import ON_GPU, assert_close, normal


def taylor(x, terms):
    def term(i, x, terms):
        power = x ** i.astype(x.dtype) / jax.scipy.special.factorial(i)
        return [jnp.where(i < terms, power, 0)]

    return series(term, terms, x, terms)[0]


def test_each_derivative_drops_a_term_in_every_mode_and_in_a_batch():
    sums = np.cumsum([0, 0, 0, 1, 2, 2, 4 / 3])  # of 2**i / i!

    def derivatives(terms):
        orders = [taylor, jax.grad(taylor), jax.jacfwd(taylor), jax.hessian(taylor)]
        return [f(jnp.float32(2), terms) for f in [*orders, jax.grad(jax.grad(taylor))]]

    got = jax.jit(jax.vmap(derivatives))(jnp.arange(5))
    assert_allclose(got, [sums[2:], sums[1:-1], sums[1:-1], sums[:-2], sums[:-2]], 1e-5)


def test_a_start_is_differentiated_and_batched_with_or_without_the_terms():
    def cubed_plus_twice(a, b):
        return series(lambda i, b: [b], jnp.int32(2), b, start=[a**3])[0]

    a, b = jnp.arange(3.0), jnp.float32(5)
    assert_allclose(jax.vmap(cubed_plus_twice, (0, None))(a, b), a**3 + 10)
    assert_allclose(jax.vmap(cubed_plus_twice, (None, 0))(b, a), 125 + 2 * a)
    for derivative in jax.jacfwd, jax.jacrev:
        slopes = [derivative(cubed_plus_twice, moving)(b, b) for moving in (0, 1, (0, 1))]
        assert_allclose(jax.tree.leaves(slopes), [75, 2, 75, 2])
    assert_allclose(jax.hessian(cubed_plus_twice)(b, b), 30)


def test_it_runs_with_no_jit():
    with jax.disable_jit():
        assert_allclose(taylor(jnp.float32(2), jnp.int32(3)), 5, 1e-6)


@pytest.mark.thorough
@pytest.mark.skipif(ON_GPU, reason="needs four host devices")
def test_shards_of_different_lengths_that_share_an_array():
    """A sum across the devices inside the loop would hang."""
    boxes = np.arange(1, 5, dtype="float32")[:, None, None] * np.float32([[[0, 0, 2.1, 1.9]]])
    arrays, mesh = {"x": normal(0, (9, 9, 2)), "boxes": boxes}, jax.make_mesh((4,), ("data",))

    def pool(arrays):
        return jax.vmap(lambda b: jd.roi_align(arrays["x"], b, 1, implementation="xla"))(
            arrays["boxes"]
        )

    want, specs = jax.jit(gradients(pool))(arrays), {"x": P(), "boxes": P("data")}
    with jax.set_mesh(mesh):
        sharded = jax.shard_map(pool, in_specs=(specs,), out_specs=P("data"))
        assert_close(jax.jit(gradients(sharded))(jax.device_put(arrays, specs)), want, 1e-5)
