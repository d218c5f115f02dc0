"""Flax's "CIRCULAR" and "REFLECT", in every convolution."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from tests.layers.test_linen import randomised
from tests.support.harness import assert_close, check, normal, wide, with_gradients

paddings = pytest.mark.parametrize("padding", ["CIRCULAR", "REFLECT"])
X, KERNEL = normal(0, (2, 5, 6, 4)), normal(1, (3, 2, 1, 4))
GEOMETRY = {"strides": (2, 1), "kernel_dilation": (1, 3)}
STILL = jnp.zeros((2, 3, 6, 12))


def by_columns(x, kernel, **options):
    columns = jd.deform_im2col(x, STILL, kernel_size=(3, 2), **options)
    return jnp.einsum("nhwkc,kc->nhwc", columns, kernel.reshape(6, 4))


def by_aggregating(x, kernel, **options):
    weights = jnp.broadcast_to(kernel.reshape(6, 4).T.ravel(), (2, 3, 6, 24))
    return jd.deform_aggregate(x, jnp.tile(STILL, 4), weights, kernel_size=(3, 2), **options)


@paddings
@pytest.mark.parametrize(
    "op",
    [
        jd.depthwise_conv,
        functools.partial(jd.deform_conv, offset=STILL),
        by_columns,
        by_aggregating,
    ],
    ids=["depthwise_conv", "deform_conv", "deform_im2col", "deform_aggregate"],
)
def test_still_taps_give_flax_s_convolution(op, padding, kernels):
    conv = nn.Conv(4, (3, 2), **GEOMETRY, padding=padding, feature_group_count=4, use_bias=False)

    def oracle(*_):
        flax = with_gradients(lambda x, kernel: conv.apply({"params": {"kernel": kernel}}, x))
        return wide(flax({"x": X, "kernel": KERNEL}, normal(99, (2, 3, 6, 4))))

    function = functools.partial(op, **GEOMETRY, padding=padding, implementation=kernels)
    check(function, oracle, {"x": X, "kernel": KERNEL})


def test_a_sample_beyond_the_padding_reads_zeros():
    x, offset = jnp.array([[10.0], [20.0], [40.0]]), jnp.full((3, 3), -0.5)
    columns = jd.deform_im2col(x, offset, kernel_size=(3,), padding="CIRCULAR")
    assert columns[0].ravel().tolist() == [20, 25, 15]


@pytest.mark.parametrize(
    "layer",
    [
        jd.linen.DepthwiseConv((3, 3), padding="CIRCULAR"),
        jd.linen.DeformConv(4, (3, 3), padding="CIRCULAR"),
        jd.linen.DCNv3(4, padding="CIRCULAR"),
        jd.linen.DCNv4(4, padding="CIRCULAR", dw_kernel_size=(3, 3)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_circular_layer_rolls_with_its_input(layer):
    """With taps that stay where they are, and so within the padding."""

    def still(path, array):
        name = jax.tree_util.keystr(path)
        if "offset_mask'" in name:
            return np.where(np.arange(108) < 72, 0, array)
        return 0 * array if "'offset'" in name else array

    apply = jax.jit(
        functools.partial(layer.apply, jax.tree.map_with_path(still, randomised(layer, X)))
    )
    assert_close(apply(np.roll(X, (1, 2), (1, 2))), np.roll(apply(X), (1, 2), (1, 2)), 1e-5)
