import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import jaxdeform as jd
from jaxdeform._ops.ndimage.positions import Mode
from tests.support import routes
from tests.support.harness import (
    assert_close,
    bf16,
    check,
    check_large,
    f16,
    f32,
    kernels_in,
    needs_gpu,
    normal,
    off_the_grid,
    thorough,
)

MODES = get_args(Mode)
every_mode = pytest.mark.parametrize("mode", MODES)
map_coordinates = jd.ndimage.map_coordinates


def points(shape, count, margin):
    return off_the_grid((count, len(shape)), np.array(shape), margin).T.astype(f32)


def scipy_oracle(**options):
    """It is linear in the array and `cval`, and smooth near positions that are off the grid."""

    def oracle(arrays, cotangent):
        x, at, cval = arrays["input"], arrays["coordinates"], arrays.get("cval", 0.0)

        def read(x=x, at=at, cval=cval):
            return ndimage.map_coordinates(x, at, cval=float(cval), **options)

        ones = np.eye(x.size).reshape(-1, *x.shape)
        nudges = 1e-6 * np.eye(x.ndim)[..., None]
        gradients = {
            "input": np.reshape([read(one, cval=0) @ cotangent for one in ones], x.shape),
            "coordinates": np.stack([read(at=at + h) - read(at=at - h) for h in nudges]) / 2e-6,
            "cval": read(0 * x, cval=1) @ cotangent,
        }
        gradients["coordinates"] *= cotangent
        return read(), {name: gradients[name] for name in arrays}

    return oracle


def check_against_scipy(shape, implementation, dtype=f32, limit=None, **options):
    arrays = {"input": normal(0, shape, dtype), "coordinates": points(shape, 60, shape[0])}
    arrays["coordinates"][:, :30] = points(shape, 30, 0)
    function = functools.partial(map_coordinates, **options, implementation=implementation)
    if "constant" in options["mode"]:
        arrays["cval"] = np.float32(1.5)
    check(function, scipy_oracle(**options), arrays, limit)


@every_mode
@pytest.mark.parametrize("order", [3, *map(thorough, (0, 1, 2, 4, 5))])
def test_values_and_gradients_on_xla(order, mode):
    check_against_scipy((17,), "xla", order=order, mode=mode)


@pytest.mark.parametrize(
    ("shape", "order", "mode", "dtype"),
    [
        ((17,), 2, "reflect", f32),
        ((1, 4), 1, "mirror", f32),
        thorough((3, 1), 2, "wrap", f32),
        thorough((17,), 5, "wrap", f32),
        thorough((5, 6), 0, "mirror", f32),
        thorough((5, 6), 1, "nearest", f16),
        thorough((5, 6), 2, "grid-wrap", f32),
        thorough((5, 6), 3, "constant", bf16),
        thorough((5, 6), 4, "grid-constant", f32),
        thorough((16, 17), 5, "reflect", f32),
        thorough((3, 4, 5), 1, "mirror", f32),
        thorough((3, 4, 2), 2, "nearest", f32),
    ],
)
def test_values_and_gradients_on_the_kernels(shape, order, mode, dtype, kernels):
    check_against_scipy(shape, kernels, dtype, order=order, mode=mode)


@pytest.mark.parametrize(
    ("shape", "order", "mode"),
    [
        thorough((3, 2, 4), 4, "mirror"),
        thorough((2, 3, 2, 3), 3, "grid-wrap"),
        ((2,) * 7, 1, "grid-constant"),
    ],
)
def test_more_corners_than_the_kernels_take(shape, order, mode):
    # At order 4 the filter makes noise five times as large along each axis, and its rounding too.
    check_against_scipy(shape, None, limit=3e-5, order=order, mode=mode)
    function = functools.partial(map_coordinates, order=order, implementation="pallas")
    with pytest.raises(ValueError, match=f"has none for order {order} in {len(shape)} dim"):
        kernels_in(function, np.ones(shape, f32), points(shape, 1, 0))


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "order"), [((100_003,), 5), ((301, 200), 2), ((301, 200), 5), ((40, 41, 39), 3)]
)
def test_large(shape, order, kernels):
    at = np.indices(shape, f32).reshape(len(shape), -1)
    arrays = {"input": normal(0, shape), "coordinates": at + normal(1, at.shape, scale=2)}
    function = functools.partial(map_coordinates, order=order, mode="mirror")
    check_large(function, arrays, kernels, routes.COLUMNS | routes.to_image(function, arrays))


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=2),
    order=st.integers(0, 5),
    mode=st.sampled_from(MODES),
)
def test_any_small_array_without_the_filter(shape, order, mode):
    x, at = normal(0, shape), points(shape, 200, 12)
    options = {"order": order, "mode": mode, "cval": -2.0, "prefilter": False}
    want = ndimage.map_coordinates(x, at, **options)
    assert_allclose(map_coordinates(x, at, **options), want, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["reflect", "mirror", "grid-wrap"])
@pytest.mark.parametrize("order", [2, 5])
def test_axes_about_as_long_as_the_spline(order, mode):
    """On shorter ones, its ends wrap round more than once."""
    options, at = {"order": order, "mode": mode, "prefilter": False}, points((8,), 200, 20)
    for x in (normal(0, size) for size in range(1, order + 3)):
        want = ndimage.map_coordinates(x, at, **options)
        assert_allclose(map_coordinates(x, at, **options), want, atol=1e-5)


@every_mode
@pytest.mark.parametrize("order", [0, thorough(1)])
def test_whole_and_half_pixels_far_outside(order, mode):
    at = np.arange(-14, 14, 0.5)[None]
    for x in np.float32([3, 1, 4, 15]), np.float32([7]):
        want = ndimage.map_coordinates(x, at, order=order, mode=mode, cval=-9)
        assert_array_equal(map_coordinates(x, at, order=order, mode=mode, cval=-9), want)


@pytest.mark.parametrize("mode", ["reflect", *map(thorough, ["mirror", "grid-wrap", "nearest"])])
@pytest.mark.parametrize("order", [3, thorough(4)])
def test_the_spline_passes_through_short_axes(order, mode):
    for x in normal(0, (1, 2)), normal(0, 3):
        y = map_coordinates(x, np.indices(x.shape), order=order, mode=mode)
        assert_allclose(y, x, atol=5e-6)


@every_mode
def test_spline_filter_against_scipy(mode):
    x, order = normal(0, (40, 33)), 2 + MODES.index(mode) % 4
    with jax.enable_x64(True):
        wide = np.asarray(jd.ndimage.spline_filter(x.astype(float), order, mode=mode))
    want = ndimage.spline_filter(x, order, mode=mode)
    assert_close(wide, want, 1e-12)
    assert_close(jd.ndimage.spline_filter(x, order, mode=mode), want, 5e-7)


def test_low_orders_need_no_filter():
    assert jd.ndimage.spline_filter(np.uint8([1, 200]), 1).tolist() == [1.0, 200.0]


@pytest.mark.parametrize("mode", ["constant", "grid-constant"])
def test_a_complex_array(mode):
    x, at = normal(0, 17) + 1j * normal(1, 17), points((17,), 50, 3)
    want = ndimage.map_coordinates(x, at, mode=mode, cval=1 - 2j)
    assert_allclose(map_coordinates(x, at, mode=mode, cval=1 - 2j), want, atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_integers_round_and_saturate_as_in_scipy(dtype):
    x, at = np.array([0, 1, 0, 127, 0, -1]).astype(dtype), [[0.5, 0.4, 2.5, 3.1, 4.5, 3.9, 4.9, 9]]
    for order in 0, 1, 3:
        got = map_coordinates(x, at, order=order, cval=-3.5)
        assert got.dtype == dtype
        assert_array_equal(got, ndimage.map_coordinates(x, np.float32(at), order=order, cval=-3.5))


@pytest.mark.parametrize("mode", ["constant", "grid-constant"])
def test_order_0_keeps_large_labels_exactly(mode):
    labels, options = np.array([2**31 - 1, 2**24 + 1]), {"order": 0, "mode": mode}
    got = map_coordinates(labels, [[0, 1, 5]], **options, cval=2**24 + 3)
    assert got.tolist() == [2**31 - 1, 2**24 + 1, 2**24 + 3]
    assert map_coordinates([True, False], [[0, 1, 5]], **options).tolist() == [True, False, False]


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("mode", ["constant", "grid-constant"])
def test_the_gradient_to_cval_alone(mode, order):
    """The result is linear in `cval`."""
    x, at = normal(0, (4, 5)), np.float32([[-0.5, 7, 1.25], [2, 1, 0.5]])
    got = jax.grad(lambda cval: map_coordinates(x, at, order=order, mode=mode, cval=cval).sum())
    want = ndimage.map_coordinates(np.zeros(x.shape), at, order=order, mode=mode, cval=1)
    assert_allclose(got(0.0), want.sum(), rtol=1e-5)


def test_booleans_are_rounded():
    got = map_coordinates([False, True], [[0.2, 0.7, 1]], order=1)
    assert got.tolist() == [False, True, True]


@pytest.mark.thorough
@every_mode
def test_hostile_positions(mode, implementation):
    x, at = normal(0, 6), np.float32([[np.nan, np.inf, -1e20, 3e9, 2.5]])
    read = functools.partial(map_coordinates, order=2, mode=mode, implementation=implementation)
    y, pullback = jax.vjp(lambda at: read(x, at), at)
    assert np.isnan(y).tolist() == [True, False, False, False, False]
    assert pullback(np.ones(5, f32))[0][0, 1:4].tolist() == [0, 0, 0]


def test_a_nan_outside_reaches_neither_the_inside_nor_its_gradient():
    def inside(x, at):
        return jnp.nansum(map_coordinates(x, at, order=1, cval=np.nan))

    x, at = np.float32([1, 2, 4]), np.float32([[0.5, 1.5, 2.5]])
    value, (dx, dat) = jax.value_and_grad(inside, (0, 1))(x, at)
    assert (value, dx.tolist(), dat.tolist()) == (4.5, [0.5, 1, 0.5], [[1, 2, 0]])


def test_the_outermost_points_take_the_slopes_inside_them(implementation):
    def total(x, at):
        return map_coordinates(x, at, order=1, implementation=implementation).sum()

    x, at = np.float32([[1, 2, 5]]), np.float32([[0, 0, 0], [0, 2, 2.5]])
    value, (dx, dat) = jax.value_and_grad(total, (0, 1))(x, at)
    assert (value, dx.tolist(), dat.tolist()) == (6, [[1, 0, 1]], [[0, 0, 0], [1, 3, 0]])


def test_coordinates_broadcast_and_may_be_one_point():
    x = normal(0, (4, 5))
    assert_array_equal(map_coordinates(x, np.ogrid[:4, :5], order=1), x)
    assert map_coordinates(x, (2, 3), order=1).tolist() == x[2, 3]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"coordinates": np.ones((9, 2))}, ValueError, "Move its last axis to the front"),
        ({"coordinates": [np.ones(2), np.ones(3)]}, ValueError, "must broadcast"),
        ({"order": 6}, ValueError, "from 0 to 5"),
        ({"mode": "border"}, ValueError, "mode must be one of"),
        ({"cval": 1j}, TypeError, "cval is complex"),
        ({"cval": (1, 2)}, TypeError, "one number"),
        ({"prefilter": "no"}, TypeError, "True or False"),
        ({"input": np.ones((0, 3))}, ValueError, "empty"),
        ({"input": np.ones((1,) * 11)}, ValueError, "A sample may read"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        map_coordinates(**{"input": np.ones((3, 3)), "coordinates": np.ones((2, 9))} | change)
