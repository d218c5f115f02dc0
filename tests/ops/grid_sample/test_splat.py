import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxdeform as jd
from jaxdeform._runtime.op import AsIfLarge
from tests.support import routes
from tests.support.harness import (
    assert_close,
    bf16,
    check,
    check_large,
    f16,
    f32,
    needs_gpu,
    normal,
    thorough,
    with_gradients,
)


def pixel_by_pixel(arrays, cotangent):
    """Every pixel adds a tent around where it lands."""
    x, flow = arrays["x"], arrays["flow"]
    y, dx, dflow = np.zeros_like(x), np.zeros_like(x), np.zeros_like(flow)
    image = x.shape[1:-1]
    for pixel in np.ndindex(x.shape[:-1]):
        lands = pixel[1:] + flow[pixel][::-1]
        for step in np.ndindex((2,) * len(image)):
            corner = np.floor(lands).astype(int) + step
            if ((corner >= 0) & (corner < image)).all():
                shares, target = 1 - abs(lands - corner), (pixel[0], *corner)
                y[target] += shares.prod() * x[pixel]
                dx[pixel] += shares.prod() * cotangent[target]
                slopes = [(2 * s - 1) * np.delete(shares, a).prod() for a, s in enumerate(step)]
                dflow[pixel] += np.array(slopes[::-1]) * (x[pixel] @ cotangent[target])
    return y, {"x": dx, "flow": dflow}


def arrays_of(shape, dtype=f32):
    flow = normal(1, (*shape[:-1], len(shape) - 2), scale=2)
    return {"x": normal(0, shape, dtype), "flow": flow}


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 5, 7, 3), f32),
        thorough((1, 17, 19, 4), bf16),
        thorough((2, 3, 4, 40), f16),
        thorough((1, 3, 5, 4, 1), f32),
    ],
)
def test_values_and_gradients(shape, dtype, implementation):
    arrays = arrays_of(shape, dtype)
    route = routes.on(implementation, routes.SPLAT | routes.to_image(jd.splat, arrays))
    function = functools.partial(jd.splat, implementation=implementation)
    check(function, pixel_by_pixel, arrays, route=route)


@given(
    image=st.lists(st.integers(1, 6), min_size=2, max_size=3),
    channels=st.integers(1, 5),
    implementation=st.sampled_from([None, AsIfLarge(), AsIfLarge(3, on_cpu=False)]),
)
def test_any_geometry(image, channels, implementation):
    function = functools.partial(jd.splat, implementation=implementation)
    check(function, pixel_by_pixel, arrays_of((2, *image, channels)))


@needs_gpu
@pytest.mark.parametrize("shape", [(3, 301, 200, 4), (2, 65, 99, 64), (1, 40, 41, 39, 1)])
def test_large(shape, kernels):
    arrays = arrays_of(shape)
    check_large(jd.splat, arrays, kernels, routes.SPLAT | routes.to_image(jd.splat, arrays))


def test_a_hostile_flow_lands_nowhere(implementation):
    x, flow = np.ones((1, 6, 1), f32), np.zeros((1, 6, 2), f32)
    flow[0, :4, 0], flow[0, 4, 1] = (np.nan, np.inf, -1e20, 3e9), np.nan
    both = with_gradients(functools.partial(jd.splat, implementation=implementation))
    y, gradients = both({"x": x, "flow": flow}, x)
    assert y.ravel().tolist() == [0, 0, 0, 0, 0, 1]
    assert_array_equal(gradients["x"].ravel(), [np.nan, 0, 0, 0, np.nan, 1])
    assert_array_equal(gradients["flow"][0].T, [[np.nan, 0, 0, 0, np.nan, -1]] * 2)


@pytest.mark.thorough
def test_900_pixels_on_one_are_summed_in_float32(implementation):
    flow = -np.stack(np.indices((30, 30), f32)[::-1], -1)
    y = jd.splat(jnp.ones((30, 30, 1), bf16), flow, implementation=implementation)
    assert y.dtype == bf16 and y[0, 0, 0] == y.astype(f32).sum() == jnp.bfloat16(900)


@pytest.mark.parametrize("shared", ["x", "flow"])
def test_a_batch_axis_of_one_broadcasts(shared):
    arrays = arrays_of((3, 4, 5, 2), bf16)
    arrays[shared] = arrays[shared][:1]

    def repeated(arrays, cotangent):
        y, gradients = pixel_by_pixel(arrays | {shared: arrays[shared].repeat(3, 0)}, cotangent)
        return y, gradients | {shared: gradients[shared].sum(0, keepdims=True)}

    check(jd.splat, repeated, arrays)
    assert jax.eval_shape(jd.splat, **arrays).dtype == bf16


def test_it_is_the_transpose_of_warp():
    x, flow = arrays_of((2, 6, 5, 3)).values()
    (transposed,) = jax.linear_transpose(lambda image: jd.splat(image, flow), x)(x)
    assert_close(transposed, jd.warp(x, flow), 1e-6)


@pytest.mark.parametrize(
    ("x", "flow", "message"),
    [
        (np.ones((4, 5, 3), "uint8"), (4, 5, 2), "x must be a floating-point"),
        (np.ones((4, 5, 3), f32), (4, 6, 2), "flow must have x's batch axes, its size"),
        (np.ones((1, 3, 4, 5), f32), (1, 2, 4, 5), "channels-first"),
    ],
)
def test_bad_input_is_named(x, flow, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.splat(x, np.zeros(flow, f32))
