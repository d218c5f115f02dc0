"""Tangents, and transposes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from tests.conformance import (
    assert_same_as_xla,
    every,
    every_linear_op,
    every_op,
    gradients,
    linear_arrays,
    with_kernels,
)
from tests.support.harness import assert_close, kernels_in, lowered_for_cuda
from tests.support.routes import kernel_names


def only(name, function, arrays):
    return lambda array: function(arrays | {name: array})


@every_op
def test_jvp_is_the_transpose_of_the_gradient(example, kernels):
    arrays, tangents = example.arrays((2,)), example.arrays((2,), seed=1)

    @jax.jit
    def both_ways(arrays, tangents):
        _, tangent = jax.jvp(with_kernels(example), (arrays,), (tangents,))
        return tangent, jax.vjp(with_kernels(example), arrays)[1](tangent)[0]

    tangent, back = both_ways(arrays, tangents)
    assert_close(
        sum(np.vdot(back[n], tangents[n]) for n in arrays), np.vdot(tangent, tangent), 1e-5
    )


@pytest.mark.thorough
@every_op
def test_forward_transformations_give_what_xla_does(example, kernels):
    tangents = example.arrays((2,), seed=1)

    def program(function):
        def along_a_line(arrays):
            return lambda t: function(jax.tree.map(lambda a, d: a + t.sum() * d, arrays, tangents))

        def everything(arrays):
            y, linearized = jax.linearize(function, arrays)
            pullback = jax.vjp(function, arrays)[1]
            line, origin = along_a_line(arrays), jnp.zeros(2)
            return {
                "linearize": linearized(tangents),
                "its transpose": jax.linear_transpose(linearized, arrays)(jnp.sin(y)),
                "the gradient's transpose": jax.linear_transpose(pullback, y)((tangents,)),
                "jacfwd": jax.jacfwd(line)(origin),
                "hessian": jax.hessian(lambda t: jnp.sin(line(t)).sum())(origin),
                "gradient of a tangent": gradients(
                    lambda a: jax.jvp(function, (a,), (tangents,))[1]
                )(arrays),
            }

        return everything

    assert_same_as_xla(example, program, example.arrays((2,)))


@pytest.mark.thorough
@every_linear_op
def test_an_op_transposes_to_each_array_that_it_is_linear_in(example, implementation):
    arrays, function = (
        example.arrays((2,)),
        functools.partial(example, implementation=implementation),
    )

    @jax.jit
    def transposes_and_gradients(arrays):
        y, pullback = jax.vjp(function, arrays)
        names, (wanted,) = linear_arrays(example), pullback(y)
        got = [jax.linear_transpose(only(n, function, arrays), arrays[n])(y)[0] for n in names]
        return got, [wanted[n] for n in names]

    assert_close(*transposes_and_gradients(arrays), 1e-5)


@every(lambda example: example.differentiable and not linear_arrays(example))
def test_an_op_that_is_linear_in_nothing_does_not_transpose(example):
    arrays, function = example.arrays((2,)), with_kernels(example)
    transposed = jax.linear_transpose(only("x", function, arrays), arrays["x"])
    with pytest.raises(TypeError, match="is not linear"):
        jax.eval_shape(transposed, jax.eval_shape(function, arrays))


def test_positions_do_not_transpose():
    x, grid = jnp.ones((2, 2, 1)), jnp.zeros((1, 1, 2))
    with pytest.raises(TypeError, match="grid_sample is not linear"):
        jax.linear_transpose(lambda grid: jd.grid_sample(x, grid), grid)(jnp.ones((1, 1, 1)))


@every_linear_op
def test_a_linear_tangent_runs_the_forward_kernel_and_no_more(example):
    arrays, function = example.arrays((2,)), with_kernels(example)
    forward = kernels_in(function, arrays)
    for name in linear_arrays(example):

        def tangent(arrays, name=name):
            return jax.jvp(only(name, function, arrays), (arrays[name],), (arrays[name],))[1]

        text = lowered_for_cuda(tangent, arrays)
        assert kernel_names(text) == forward and "stablehlo.gather" not in text


def test_the_default_has_forward_mode_wherever_it_runs():
    x, offset = jnp.array([[10.0], [20.0], [40.0]]), jnp.full((3, 1), 0.5)
    jacobian = jax.jacfwd(lambda o: jd.deform_conv(x, o, jnp.ones((1, 1, 1))))(offset)
    np.testing.assert_array_equal(jacobian.squeeze(), np.diag([10, 20, -40]))
