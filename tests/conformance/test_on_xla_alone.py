"""The ops that have no kernels, under JAX's transformations, in export and on many devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from tests.conformance import ON_XLA_ALONE, gradients, name_of
from tests.conformance.test_sharding import assert_stays_sharded
from tests.support.harness import ON_GPU, assert_close

pytestmark = pytest.mark.parametrize("example", ON_XLA_ALONE, ids=name_of)


def test_a_batch_is_its_examples_one_by_one(example):
    arrays = example.arrays((2, 3))
    each = [example({n: a[i] for n, a in arrays.items()}) for i in np.ndindex(2, 3)]
    want = np.stack(each).reshape(2, 3, *each[0].shape)
    assert np.ptp(want, axis=(0, 1)).any()
    for function in example, jax.jit(jax.vmap(example, 1, 1)), jax.vmap(jax.vmap(example)):
        assert_close(function(arrays), want, 1e-6)


def test_an_empty_batch_gives_an_empty_result(example):
    assert example(example.arrays((0,))).shape == (0, *example(example.arrays(())).shape)


def test_forward_mode_agrees_with_reverse_mode(example):
    arrays, tangents = example.arrays((2,)), example.arrays((2,), seed=1)
    _, gradient = gradients(example)(arrays)
    _, slope = jax.jvp(lambda a: jnp.sum(jnp.sin(example(a)) ** 2), (arrays,), (tangents,))
    assert_close(slope, sum(np.vdot(gradient[name], tangents[name]) for name in arrays), 1e-4)
    assert bool(slope) == example.differentiable


def test_it_exports_with_a_symbolic_batch(example):
    arrays, batch = example.arrays((3,)), export.symbolic_shape("b")
    types = {n: jax.ShapeDtypeStruct(batch + a.shape[1:], a.dtype) for n, a in arrays.items()}
    assert_close(
        export.export(jax.jit(partial(example)))(types).call(arrays), example(arrays), 1e-6
    )


def test_it_moves_nothing_to_the_device_unasked(example):
    arrays = jax.device_put(example.arrays((2,)))
    with jax.transfer_guard("disallow"):
        y = example(arrays)
    assert_close(y, jax.jit(partial(example))(arrays), 1e-6)


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and runs in the suite without one")
@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(example, mode):
    assert_stays_sharded(example, mode)
