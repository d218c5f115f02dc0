"""Worked values for the border rules, and inputs that have broken other libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxdeform as jd
from tests.support.geometry import Conv
from tests.support.harness import ON_GPU, bf16, f32, normal, with_gradients


@pytest.fixture
def conv(implementation):
    return functools.partial(jd.deform_conv, implementation=implementation)


def sample_row(conv, row, positions, dtype=f32, **options):
    """Values at `positions` of a 1-D image, and the gradients of their sum."""
    offset = np.array(positions, f32) - np.arange(len(positions), dtype=f32)
    arrays = {"x": jnp.array(row, dtype)[:, None], "offset": offset[:, None]}
    padding = [(0, len(positions) - len(row))]
    function = functools.partial(
        conv, kernel=jnp.ones((1, 1, 1), dtype), padding=padding, **options
    )
    y, gradients = with_gradients(function)(arrays, jnp.ones(arrays["offset"].shape, dtype))
    return (np.asarray(a, f32).ravel() for a in (y, gradients["offset"], gradients["x"]))


@pytest.mark.parametrize(
    ("border", "values", "slopes"),
    [
        ("zeros", [0, 5, 10, 40, 20, 0], [10, 10, 10, -40, -40, 0]),
        ("mmcv", [0, 5, 10, 40, 20, 0], [0, 10, 10, -40, -40, 0]),
        ("caffe", [0, 0, 10, 40, 40, 0], [0, 0, 10, 0, 0, 0]),
    ],
)
def test_border_rules(conv, border, values, slopes):
    y, doffset, _ = sample_row(conv, [10, 20, 40], [-1, -0.5, 0, 2, 2.5, 3], border=border)
    assert_array_equal([y, doffset], [values, slopes])


@pytest.mark.parametrize("border", ["zeros", "mmcv", "caffe"])
def test_huge_positions_are_outside_and_nan_stays_in_its_output(conv, border):
    far = [1e20, -1e20, 3e9, -3e9, np.inf, -np.inf, 65_000]
    y, doffset, dx = sample_row(conv, [10, 20, 40], [*far, np.nan, 0.5], border=border)
    assert_array_equal(y, [0] * len(far) + [np.nan, 15])
    assert_array_equal(doffset[: len(far)], 0)
    assert_array_equal(dx, [0.5, 0.5, 0])


def test_an_infinite_edge_pixel_is_not_read_from_outside(conv):
    y, doffset, _ = sample_row(conv, [np.inf, 1, 2, np.inf], [-1.5, 1.5, 4, 4.5])
    assert_array_equal([y, doffset], [[0, 1.5, 0, 0], [0, 1, 0, 0]])


def test_nan_stays_in_its_weight_group(conv):
    offset = jnp.zeros((3, 2)).at[1, 0].set(jnp.nan)
    y = conv(jnp.ones((3, 2)), offset, jnp.ones((1, 1, 2)))
    assert_array_equal(y, [[1, 1], [np.nan, 1], [1, 1]])


def test_fractions_survive_far_along_a_bfloat16_row(conv):
    x = (jnp.arange(640) % 2).astype(bf16)[:, None]
    y = conv(x, jnp.full((640, 1), 0.25, bf16), jnp.ones((1, 1, 1), bf16))
    assert y[600, 0] == 0.25


def test_a_bfloat16_gradient_is_summed_in_float32(conv):
    """In bfloat16, 900 ones come to 256 one by one, and miss 900 in pairs too. 4,096 would not."""
    _, _, dx = sample_row(conv, [1, 1, 1], [1] * 900, bf16)
    assert_array_equal(dx, [0, 900, 0])


def test_a_bfloat16_bias_gradient_is_summed_in_float32():
    x, kernel = jnp.zeros((900, 1), bf16), jnp.ones((1, 1, 1), bf16)
    gradient = jax.grad(lambda b: jd.deform_conv(x, x, kernel, b).astype(f32).sum())
    assert gradient(jnp.zeros(1, bf16)) == 900


@pytest.mark.parametrize(
    ("strides", "padding", "dilation"),
    [((2, 3), "SAME", (1, 1)), ((1, 2), "VALID", (3, 2)), ((2, 1), ((3, -1), (0, 2)), (2, 1))],
)
def test_zero_offsets_give_exactly_the_plain_convolution(conv, strides, padding, dilation):
    x, kernel = normal(0, (2, 8, 9, 4), scale=3).round(), normal(1, (3, 2, 2, 6), scale=3).round()
    layouts = "NHWC", "HWIO", "NHWC"
    want = lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, layouts, 2)
    offset = jnp.zeros((*want.shape[:-1], 12))
    got = conv(x, offset, kernel, strides=strides, padding=padding, kernel_dilation=dilation)
    assert_array_equal(got, want.round())  # cuDNN may go through a transform that rounds


def ones(conv, image, size, padding):
    arrays = {"x": jnp.ones((*image, 1)), "kernel": jnp.ones((*size, 1, 1))}
    offset = jnp.zeros((*image, 2 * size[0] * size[1]))
    function = functools.partial(conv, offset=offset, padding=padding)
    return jax.tree.map(jnp.squeeze, with_gradients(function)(arrays, arrays["x"]))


def test_a_window_taller_than_the_image(conv):
    y, gradients = ones(conv, (4, 3), (5, 1), (2, 0))
    assert_array_equal([y, gradients["x"]], [[[3] * 3, [4] * 3, [4] * 3, [3] * 3]] * 2)


def test_the_kernel_gradient_counts_pixels(conv):
    _, gradients = ones(conv, (10, 10), (3, 3), 1)
    assert_array_equal(gradients["kernel"], [[81, 90, 81], [90, 100, 90], [81, 90, 81]])


@pytest.mark.parametrize("images", [33, 37, 70_000] if ON_GPU else [33, 37])
def test_each_image_gets_its_own_result(conv, images):
    x = jnp.arange(images, dtype=f32).reshape(-1, 1, 1, 1)
    assert_array_equal(conv(x, jnp.zeros((images, 1, 1, 2)), jnp.full((1, 1, 1, 1), 2.0)), 2 * x)


def test_an_empty_batch(conv):
    arrays = Conv((0, 4, 5, 2), (3, 3), bias=True).arrays()
    y, gradients = with_gradients(conv)(arrays, jnp.zeros((0, 4, 5, 4)))
    assert y.shape == (0, 4, 5, 4)
    for name, array in arrays.items():
        assert_array_equal(gradients[name], np.zeros_like(array), strict=True)


def test_dtypes_promote_and_gradients_keep_their_own():
    arrays = Conv((1, 3, 3, 2), (1, 1), dtype=bf16, offset_dtype="float16", bias=True).arrays()
    arrays["kernel"] = arrays["kernel"].astype(f32)
    y, gradients = with_gradients(jd.deform_conv)(arrays, jnp.ones((1, 3, 3, 4)))
    assert y.dtype == f32
    assert {n: a.dtype for n, a in gradients.items()} == {n: a.dtype for n, a in arrays.items()}
