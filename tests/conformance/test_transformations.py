"""Reverse mode, `vmap`, loops, and JAX's debugging switches."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES
from tests.conformance import (
    ON_XLA_ALONE,
    assert_same_as_xla,
    every_differentiable_op,
    every_op,
    gradients,
    name_of,
    with_kernels,
)
from tests.support.harness import kernels_in, lowered_for_cuda, needs_gpu


def stacked(arrays, axes):
    return {
        name: a if axes[name] is None else np.stack([a, 0.3 - 0.9 * a], axes[name])
        for name, a in arrays.items()
    }


def batch_axes(arrays):
    return {name: None if name == "kernel" else 0 for name in arrays}


def scanned(function):
    return lambda arrays: lax.scan(lambda c, arrays: (c, function(arrays)), 0, arrays)[1]


def in_flax(function):
    """Each array is a parameter with two leading axes: one for `nn.scan`, and one for `nn.vmap`."""

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, carry, _):
            return carry, function(dict(self.variables["params"]))

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": False}}
    layers = nn.scan(
        nn.vmap(nn.remat(Layer), in_axes=None, out_axes=(None, 0), axis_size=2, **axes),
        length=2,
        **axes,
    )
    return lambda arrays: layers().apply({"params": arrays}, 0, None)[1]


def first_order_programs(example):
    """Pairs of a transformation of the op, and its input. Most launch on a batch of two."""
    one, two = example.arrays(()), example.arrays((2,))
    every = dict.fromkeys(one, 0)
    programs = {
        "checkpoint": (lambda f: gradients(jax.checkpoint(f)), two),
        "scan": (lambda f: gradients(scanned(f)), stacked(two, every)),
        "flax": (lambda f: gradients(in_flax(f)), stacked(stacked(two, every), every)),
        "per-example": (
            lambda f: jax.vmap(gradients(f), (batch_axes(one),)),
            stacked(two, batch_axes(one)) if "kernel" in one else two,
        ),
    }
    for name in one:
        axes = {other: -1 if other == name else None for other in one}
        alone = two if name == "kernel" else one
        programs[f"vmap {name}"] = (
            lambda f, axes=axes: gradients(jax.vmap(f, (axes,))),
            stacked(alone, axes),
        )
    inner = {name: None if name == "kernel" else 1 for name in one}
    programs["nested"] = (
        lambda f: gradients(jax.vmap(jax.vmap(f, (inner,)))),
        stacked(stacked(one, inner), every),
    )
    return programs


def test_every_public_op_has_an_example():
    """But for those with no kernels, which `test_on_xla_alone.py` has."""
    named = map(name_of, [*EXAMPLES, *ON_XLA_ALONE])
    assert sorted(named) == sorted([*jd.__all__, *jd.ndimage.__all__])


@needs_gpu
@every_op
def test_slices_that_start_off_alignment_go_in_and_out(example):
    """64 examples make whole blocks of 256 bytes, which XLA would not copy."""

    def program(function):
        def on_slices(arrays):
            y = function({name: a if name == "kernel" else a[1:] for name, a in arrays.items()})
            return jnp.ones((len(y) + 3, *y.shape[1:])).at[1:-2].set(y)

        return gradients(on_slices)

    assert_same_as_xla(example, program, example.arrays((65,)))


@pytest.mark.thorough
@every_op
def test_transformations_give_what_xla_does(example, kernels):
    programs, arrays = zip(*first_order_programs(example).values(), strict=True)

    def together(function):
        return lambda arrays: [p(function)(a) for p, a in zip(programs, arrays, strict=True)]

    assert_same_as_xla(example, together, arrays)


@pytest.mark.parametrize("name", ["per-example", "vmap kernel", "nested"])
def test_vmap_with_weights(name, kernels):
    example = next(e for e in EXAMPLES if e.op is jd.depthwise_conv)
    assert_same_as_xla(example, *first_order_programs(example)[name])


@every_differentiable_op
def test_transformations_keep_both_passes_on_the_kernels(example):
    """Forward and backward are each a launch, and nothing of the XLA definition is beside them."""
    for name, (program, arrays) in first_order_programs(example).items():
        text = str(jax.make_jaxpr(program(with_kernels(example)))(arrays))
        assert "wanted=None" in text and "wanted=(True" in text, name
        padding = "" if "segment_ids" in example.shapes else r"|\bpad\b"  # which shifts the ids
        assert not re.search(f"gather|scatter|dot_general|conv_general|sqrt{padding}", text), name
    function = with_kernels(example)
    program, arrays = first_order_programs(example)["flax"]
    plain = kernels_in(gradients(function), example.arrays((2,)))
    assert len(plain) >= 2 and set(kernels_in(program(function), arrays)) == set(plain)


@every_differentiable_op
def test_gradients_that_nobody_asked_for_launch_nothing(example):
    arrays, function = example.arrays((2,)), with_kernels(example)
    image, *others = arrays
    assert "mosaic_gpu" not in lowered_for_cuda(jax.grad(lambda s: s * function(arrays).size), 1.0)
    if others and "activation" not in example.options:  # whose gradients share a kernel
        own = [
            set(kernels_in(jax.grad(lambda a, n=n: function(arrays | {n: a}).sum()), arrays[n]))
            for n in (image, others[0])
        ]
        assert own[0] and own[1] and not own[0] & own[1]


@pytest.mark.thorough
@every_op
def test_higher_derivatives(example, kernels):
    def program(function):
        def sharpness(arrays):
            return sum(jnp.sum(g**2) for g in gradients(function)(arrays)[1].values())

        def two_outputs(arrays):
            return function(jax.tree.map_with_path(first_image, arrays)).ravel()[:2]

        return lambda arrays: (jax.grad(sharpness)(arrays), jax.jacrev(two_outputs)(arrays))

    def first_image(path, array):
        return array if "kernel" in example.shapes else array[0]

    assert_same_as_xla(example, program, example.arrays((2,)))


@every_op
def test_an_empty_batch(example, kernels):
    arrays = example.arrays((0,))
    value, got = jax.jit(gradients(with_kernels(example)))(arrays)
    assert value == 0
    jax.tree.map(lambda g, a: np.testing.assert_array_equal(g, 0 * a, strict=True), got, arrays)


@every_op
def test_eager_calls_compile_once(example, kernels, caplog):
    # A process's first kernel imports parts of Pallas that reset JAX's caches.
    with_kernels(example)(example.arrays((1,)))
    step = gradients(with_kernels(example))
    step(example.arrays((2,)))
    with jax.log_compiles():
        step(example.arrays((2,), seed=1))
    assert not [record for record in caplog.records if "ompil" in record.getMessage()]


@every_differentiable_op
def test_nothing_leaks_a_tracer(example):
    """Shapes that no other test has, so that the kernels are traced here."""
    with jax.checking_leaks():
        assert len(kernels_in(gradients(with_kernels(example)), example.arrays((11,)))) >= 2


@every_op
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_an_eager_call_moves_nothing_from_the_host(example, implementation):
    arrays = jax.device_put(example.arrays((2,)))
    with jax.transfer_guard("disallow"):
        y = example(arrays, implementation=implementation)
    assert np.isfinite(y).all()
