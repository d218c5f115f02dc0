"""The DCNv3, DCNv4 and attention layers, against the steps that define them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import erf

import jaxdeform as jd
from jaxdeform.linen import DCNv3, DCNv4, DeformAttention
from tests.layers.test_linen import KEY, from_numpy, randomised, shapes
from tests.support.harness import assert_close, bf16, normal

LEVELS = ((4, 6), (2, 3))


def linear(rows, columns):
    return {"kernel": (rows, columns), "bias": (columns,)}


def apply(params, x):
    return x @ params["kernel"] + params["bias"]


def depthwise(params, x):
    layouts = "NHWC", "HWIO", "NHWC"
    y = lax.conv_general_dilated(x, params["kernel"], (1, 1), "SAME", None, None, layouts, 8)
    return np.asarray(y) + params["bias"]


def blend(params, y, value, guide):
    share = (1 / (1 + np.exp(-apply(params["center_feature_scale_proj"], guide)))).repeat(4, -1)
    return y * (1 - share) + value * share


def test_parameters():
    x, dw = jnp.ones((1, 5, 5, 8)), {"kernel": (5, 5, 1, 8), "bias": (8,)}
    options = {"group": 2, "dw_kernel_size": (5, 5), "center_feature_scale": True}
    assert shapes(DCNv3(8, **options), x) == {
        "input_proj": linear(8, 8),
        "dw_conv": dw,
        "dw_norm": {"scale": (8,), "bias": (8,)},
        "offset": linear(8, 36),
        "mask": linear(8, 18),
        "center_feature_scale_proj": linear(8, 2),
        "output_proj": linear(8, 8),
    }
    assert shapes(DCNv4(8, remove_center=True, output_bias=False, **options), x) == {
        "value_proj": linear(8, 8),
        "offset_mask_dw": dw,
        "offset_mask": linear(8, 48),
        "center_feature_scale_proj": linear(8, 2),
        "output_proj": {"kernel": (8, 8)},
    }
    assert shapes(DCNv4(8, without_pointwise=True), x) == {"offset_mask": linear(8, 108)}
    arguments = jnp.ones((3, 6)), jnp.ones((3, 1, 2)), jnp.ones((30, 7)), np.array(LEVELS)
    variables = jax.eval_shape(lambda: DeformAttention(8, 2, 2, (3, 1)).init(KEY, *arguments))
    assert jax.tree.map(jnp.shape, variables["params"]) == {
        "value_proj": linear(7, 8),
        "sampling_offsets": linear(6, 16),
        "attention_weights": linear(6, 8),
        "output_proj": linear(8, 8),
    }


@pytest.mark.parametrize("stride", [1, 2])
def test_dcnv3(stride):
    options = {"strides": stride, "padding": 1, "offset_scale": 1.5}
    layer, x = DCNv3(8, group=2, center_feature_scale=True, **options), normal(0, (2, 5, 6, 8))
    variables = randomised(layer, x)
    params = variables["params"]
    value, side = apply(params["input_proj"], x), depthwise(params["dw_conv"], x)
    side = side[:, ::stride, ::stride]
    side = (side - side.mean(-1, keepdims=True)) / np.sqrt(side.var(-1, keepdims=True) + 1e-6)
    side = side * params["dw_norm"]["scale"] + params["dw_norm"]["bias"]
    side = side * (1 + np.asarray(erf(side / 2**0.5))) / 2
    scores = np.exp(apply(params["mask"], side)).reshape(*side.shape[:3], 2, 9)
    weights = (scores / scores.sum(-1, keepdims=True)).reshape(*side.shape[:3], 18)
    y = np.asarray(jd.deform_aggregate(value, apply(params["offset"], side), weights, **options))
    want = apply(params["output_proj"], blend(params, y, value[:, ::stride, ::stride], side))
    assert_close(jax.jit(layer.apply)(variables, x), want, 1e-5)


def test_dcnv4():
    options = {"padding": "VALID", "remove_center": True, "border": "caffe"}
    layer = DCNv4(8, group=2, dw_kernel_size=(3, 5), center_feature_scale=True, **options)
    x = normal(0, (2, 5, 6, 8))
    variables = randomised(layer, x)
    params = variables["params"]
    value, side = apply(params["value_proj"], x), depthwise(params["offset_mask_dw"], x)
    predicted = apply(params["offset_mask"], side[:, 1:-1, 1:-1])
    y = np.asarray(jd.deform_aggregate(value, predicted[..., :32], predicted[..., 32:], **options))
    want = apply(params["output_proj"], blend(params, y, value[:, 1:-1, 1:-1], y))
    assert_close(jax.jit(layer.apply)(variables, x), want, 1e-5)


def test_a_bfloat16_block_trains():
    check_training("xla")


@pytest.mark.thorough
def test_a_bfloat16_block_trains_on_every_implementation(implementation):
    check_training(implementation)


def check_training(implementation):
    layer = DCNv4(8, group=1, dtype=bf16, implementation=implementation)
    x = normal(0, (2, 4, 4, 8))
    target = np.roll(x, 1, axis=2)

    def loss(variables):
        return jnp.mean((layer.apply(variables, x) - target) ** 2)

    def step(variables, _):
        value, gradients = jax.value_and_grad(loss)(variables)
        return jax.tree.map(lambda v, g: v - 0.2 * g, variables, gradients), value

    _, losses = lax.scan(step, jax.jit(layer.init)(KEY, x), length=60)
    assert losses[-1] < losses[0] / 2


def test_heads_start_along_their_own_rays():
    layer = DeformAttention(8, 8, 2, (2, 1), kernel_init=from_numpy)
    arguments = jnp.ones((3, 8)), jnp.ones((3, 1, 2)), jnp.ones((30, 8)), LEVELS
    params = jax.jit(lambda: layer.init(KEY, *arguments))()["params"]
    rays = np.array([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    want = np.stack([rays, 2 * rays, rays], axis=1).ravel()
    assert_close(params["sampling_offsets"]["bias"], want, 1e-6)
    assert not params["sampling_offsets"]["kernel"].any()
    assert not any(leaf.any() for leaf in params["attention_weights"].values())


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"num_heads": 3}, {}, r"num_heads must divide features \(8\)"),
        ({"num_levels": 3}, {}, "num_levels is 3, but level_shapes is"),
        ({"num_points": (1, 2, 3)}, {}, "num_points must be a positive int for each of 2 levels"),
        ({"use_value_proj": False}, {}, "Without a projection, value must have 8 channels"),
        ({}, {"reference": np.ones((3, 2))}, r"reference must have the query's axes \(3,\)"),
        ({}, {"reference": np.ones((3, 2, 3))}, "then 2 or 4 numbers"),
        ({}, {"mask": np.ones((1, 30), bool)}, r"mask must have shape \(30,\)"),
    ],
)
def test_attention_errors(fields, change, message):
    layer = DeformAttention(**{"features": 8, "num_heads": 2, "num_levels": 2, **fields})
    arrays = {"query": np.ones((3, 8)), "reference": np.ones((3, 1, 2)), "value": np.ones((30, 7))}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda a: layer.init(KEY, level_shapes=LEVELS, **a), arrays | change)
