"""The linen layers."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform.linen import BlockExpand, DeformConv, DepthwiseConv, Normalize, UpsampleNearest
from tests.support.geometry import Conv
from tests.support.harness import assert_close, bf16, normal, wide

KEY = jax.random.key(0)


def shapes(layer, *args):
    return jax.tree.map(jnp.shape, jax.eval_shape(layer.init, KEY, *args)["params"])


def randomised(layer, *args):
    leaves, tree = jax.tree.flatten(jax.eval_shape(layer.init, KEY, *args))
    return tree.unflatten([normal(10 + i, leaf.shape, scale=0.3) for i, leaf in enumerate(leaves)])


def from_numpy(key, shape, dtype):
    """An initialiser that leaves no random number generator to compile."""
    return normal(0, shape, dtype)


def test_deform_conv_parameters():
    layer = DeformConv(8, (3, 2), feature_group_count=2, offset_groups=3)
    assert shapes(layer, jnp.ones((1, 5, 5, 6))) == {
        "kernel": (3, 2, 3, 8),
        "bias": (8,),
        "offset": {"kernel": (3, 2, 6, 54), "bias": (54,)},
    }
    layer = DeformConv(8, (3,), modulated=False, use_bias=False)
    assert shapes(layer, jnp.ones((5, 6)), jnp.ones((5, 7))) == {
        "kernel": (3, 6, 8),
        "offset": {"kernel": (3, 7, 3), "bias": (3,)},
    }


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((2, 8, 7, 4), (3, 3), {"strides": 2}),
        ((8, 7, 4), (3, 2), {"kernel_dilation": 2, "padding": "VALID", "feature_group_count": 2}),
        ((2, 3, 9, 4), (3,), {"padding": "CAUSAL", "kernel_dilation": 2}),
        ((1, 4, 5, 4, 2), (2, 2, 3), {"padding": (1, 0, (2, 1)), "strides": (1, 2, 1)}),
    ],
)
def test_a_fresh_deform_conv_equals_conv(shape, size, options):
    x, options = normal(0, shape), {**options, "kernel_init": from_numpy, "bias_init": from_numpy}
    got, variables = jax.jit(DeformConv(6, size, **options).init_with_output)(KEY, x)
    params = {name: variables["params"][name] for name in ("kernel", "bias")}
    assert_close(got, jax.jit(nn.Conv(6, size, **options).apply)({"params": params}, x), 1e-5)


def test_deform_conv_uses_its_predictions_as_documented(implementation):
    options = {"mask_scale": 1.5, "max_offset": 3.0, "border": "caffe"}
    layer = DeformConv(4, (3, 3), offset_groups=2, implementation=implementation, **options)
    x, guide, flow = normal(0, (1, 5, 6, 4)), normal(1, (1, 5, 6, 3)), normal(2, (5, 6, 36))
    variables = randomised(layer, x, guide, flow)
    params = dict(variables["params"])
    predicted = wide(jax.jit(nn.Conv(54, (3, 3)).apply)({"params": params.pop("offset")}, guide))
    offset, mask = 3 * np.tanh(predicted[..., :36]) + flow, 1.5 / (1 + np.exp(-predicted[..., 36:]))
    arrays = wide({"x": x, "offset": offset, "mask": mask, **params})
    want, _ = Conv(x.shape, (3, 3), border="caffe").oracle()(arrays, np.zeros((1, 5, 6, 4)))
    assert_close(jax.jit(layer.apply)(variables, x, guide, flow), want, 1e-5)


@pytest.mark.parametrize(("dtype", "width"), [(bf16, 32), (jnp.float32, 28)])
def test_the_predictor_is_computed_at_a_width_that_tensor_cores_take(dtype, width):
    layer, x = DeformConv(8, (3, 3), dtype=dtype), jnp.ones((1, 5, 5, 8))
    program = jax.make_jaxpr(layer.apply)(jax.eval_shape(layer.init, KEY, x), x)
    (conv,) = (e for e in program.eqns if e.primitive.name == "conv_general_dilated")
    assert conv.outvars[0].aval.shape == (1, 5, 5, width)


def test_a_fresh_deform_conv_learns_a_shift(implementation):
    """Offsets start on whole pixels, where a careless slope is zero."""
    x = jnp.sin(jnp.arange(48) / 5)[:, None]
    layer = DeformConv(1, (1,), kernel_init=nn.initializers.ones, implementation=implementation)
    variables = jax.jit(layer.init)(KEY, x)

    def loss(shift):
        predictor = {**variables["params"]["offset"], "bias": jnp.array([shift, 0])}
        y = layer.apply({"params": {**variables["params"], "offset": predictor}}, x)
        return jnp.mean((y[:-2] - x[2:]) ** 2)

    shift = jax.lax.fori_loop(0, 30, lambda _, shift: shift - 10 * jax.grad(loss)(shift), 0.0)
    assert shift == pytest.approx(2, abs=0.01)


def test_deform_conv_computes_in_dtype_and_stores_in_param_dtype():
    layer = DeformConv(4, (3, 3), dtype=bf16)
    y, variables = jax.eval_shape(layer.init_with_output, KEY, jnp.ones((5, 5, 2)))
    assert y.dtype == bf16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"kernel_size": 3}, {}, r"Write \(3, 3\)"),
        ({"offset_groups": 4}, {}, r"offset_groups must divide x's channels \(6\)"),
        ({"feature_group_count": 3}, {}, r"feature_group_count .* divide features \(4\)"),
        ({}, {"guide": np.ones((4, 5, 6))}, "guide may differ from x only in channels"),
        ({}, {"base_offset": np.ones((5, 5, 2))}, r"base_offset must broadcast to .* \(5, 5, 18\)"),
    ],
)
def test_deform_conv_errors(fields, arguments, message):
    layer = DeformConv(**{"features": 4, "kernel_size": (3, 3), **fields})
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(layer.init, KEY, jnp.ones((5, 5, 6)), **arguments)


def test_depthwise_conv_interchanges_with_a_grouped_conv():
    options = {"kernel_size": (3, 5), "strides": (2, 1), "kernel_dilation": (1, 2)}
    layer, x = DepthwiseConv(channel_multiplier=2, **options), normal(0, (2, 7, 8, 3))
    assert shapes(layer, x) == {"kernel": (3, 5, 1, 6), "bias": (6,)}
    variables = randomised(layer, x)
    want = jax.jit(nn.Conv(6, feature_group_count=3, **options).apply)(variables, x)
    assert_close(jax.jit(layer.apply)(variables, x), want, 1e-5)


@pytest.mark.parametrize(("shared", "shape"), [(False, (2,)), (True, (1,))])
def test_normalize_learns_a_scale(shared, shape):
    layer = Normalize(use_scale=True, channel_shared=shared, return_norm=True)
    x, scale = jnp.array([[3.0, 4.0]]), jnp.array([10.0, 20.0])[: shape[0]]
    assert shapes(layer, x) == {"scale": shape}

    def total(scale):
        y, norm = layer.apply({"params": {"scale": scale}}, x)
        return y.sum(), norm

    (value, norm), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(scale)
    want = (14.0, np.array([1.4])) if shared else (22.0, np.array([0.6, 0.8]))
    assert_close((value, gradient, norm), (*want, np.array([[5.0]])), 1e-6)


@pytest.mark.parametrize(
    ("layer", "function", "options"),
    [
        (Normalize, jd.normalize, {"ord": 1, "axis": (1, 2), "epsilon": 0.5}),
        (UpsampleNearest, jd.upsample_nearest, {"factor": (1, 3)}),
        (UpsampleNearest, jd.upsample_nearest, {"size": (7, 9)}),
        (BlockExpand, jd.block_expand, {"block": (2, 2), "strides": 2, "ceil_mode": False}),
        (
            functools.partial(BlockExpand, sequence=True),
            jd.block_sequence,
            {"block": (2, 2), "padding": 1, "kernel_dilation": 2, "order": "tap"},
        ),
    ],
)
def test_layers_without_parameters_are_their_functions(layer, function, options):
    x = normal(0, (2, 5, 4, 3))
    got, variables = layer(**options).init_with_output(KEY, x)
    assert not variables
    assert_close(got, function(x, **options), 0)
