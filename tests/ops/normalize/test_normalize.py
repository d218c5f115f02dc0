import functools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxdeform as jd
from tests.support import reference
from tests.support.harness import (
    LIMITS,
    assert_close,
    bf16,
    check,
    check_large,
    f16,
    f32,
    needs_gpu,
    normal,
    torch_oracle,
    wide,
    with_gradients,
)
from tests.support.routes import (
    LONG_ROWS,
    SHORT_ROWS,
    on,
)


def check_formula(implementation, x, route=None, **options):
    function = functools.partial(jd.normalize, return_norm=True, implementation=implementation)
    oracle = functools.partial(reference.normalize, **options)
    check(functools.partial(function, **options), oracle, {"x": x}, route=route)


@pytest.mark.parametrize(
    ("x", "dnorm", "options", "dx"),
    [
        ([3, 4], 0, {}, [0.128, -0.096]),
        ([3, 4], 0, {"fix_gradient": True}, [0.64, -0.48]),
        ([3, 4], 1, {}, [0.728, 0.704]),
        ([3, 4], 1, {"bp_norm": False}, [0.128, -0.096]),
        ([3, -1, 0], 0, {"ord": 1}, [0.0625, 0.1875, 0]),
        ([0, 0], 0, {}, [1e6, 0]),
    ],
)
def test_worked_gradients(x, dnorm, options, dx, implementation):
    options = {**options, "return_norm": True, "implementation": implementation}
    cotangent = np.eye(len(x), dtype=f32)[0], np.array([dnorm], f32)
    both = with_gradients(functools.partial(jd.normalize, **options))
    (y, norm), gradients = both({"x": np.array(x, f32)}, cotangent)
    np.testing.assert_allclose(gradients["x"], dx, rtol=1e-5)
    np.testing.assert_allclose(y * norm, x, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "route"),
    [
        ((3, 5, 128), bf16, {}, SHORT_ROWS),
        ((37, 3), f16, {"ord": 1}, SHORT_ROWS),
        ((3, 1001), f32, {"ord": 1, "fix_gradient": True}, LONG_ROWS),
        ((2, 9, 11, 56), bf16, {"axis": (1, 2, 3)}, LONG_ROWS),
        ((4, 6, 5), f32, {"axis": (2, 0), "bp_norm": False}, SHORT_ROWS),
    ],
)
def test_matches_the_formula(shape, dtype, options, route, implementation):
    check_formula(implementation, normal(0, shape, dtype), on(implementation, route), **options)


@hypothesis.given(rows=st.integers(1, 20), length=st.integers(2, 700), ord=st.sampled_from([1, 2]))
def test_any_width_matches_the_formula(rows, length, ord, implementation):
    check_formula(implementation, normal(0, (rows, length)), ord=ord)


@pytest.mark.parametrize("ord", [1, 2])
def test_matches_torch(ord, implementation):
    functional = pytest.importorskip("torch.nn.functional")
    function = functools.partial(jd.normalize, ord=ord, axis=1, implementation=implementation)
    oracle = torch_oracle(lambda x: functional.normalize(x, ord, 1))
    check(function, oracle, {"x": normal(0, (3, 24, 2))})


def test_16_bit_squares_do_not_overflow(implementation):
    x = np.full((1, 4), 30_000, f16)
    y, norm = jd.normalize(x, return_norm=True, implementation=implementation)
    assert (y.tolist(), norm.item(), norm.dtype) == ([[0.5] * 4], pytest.approx(60_000), f32)


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "route"),
    [
        ((7001, 512), bf16, SHORT_ROWS),
        ((70_001, 3), f32, SHORT_ROWS),
        ((5, 739_328), f16, LONG_ROWS),
    ],
)
def test_large_shapes_match_float64_and_repeat_exactly(shape, dtype, route, kernels):
    function = functools.partial(jd.normalize, return_norm=True)
    check_large(function, {"x": normal(0, shape, dtype)}, kernels, route)


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (1e19, f32, {}),
        (1e30, bf16, {}),
        (5e37, f32, {}),
        (8e37, f32, {"ord": 1}),
        (1e-25, f32, {"epsilon": 0}),
    ],
)
def test_sums_that_leave_the_range_of_float32(size, dtype, options, implementation):
    """Beside a row of ordinary size."""
    x, cotangent = np.array([[3 * size, -4 * size], [3, -4]]), np.array([[1.0, 0], [1, 0]])
    function = functools.partial(jd.normalize, **options, implementation=implementation)
    y, gradients = with_gradients(function)({"x": x.astype(dtype)}, cotangent.astype(dtype))
    l1 = options.get("ord") == 1
    want = np.array([[3, -4]] * 2) / (7 if l1 else 5)
    assert_close([y, function(x.astype(dtype))], [want, want], LIMITS[dtype])
    if size < 1e37:  # beyond, the gradient is too small for float32
        assert_close(
            wide(gradients["x"]) * [[size], [1]], np.array([[0.128, 0.096]] * 2), LIMITS[dtype]
        )


def test_a_huge_norm_is_returned(implementation):
    x = np.array([3e19, -4e19], f32)
    assert jd.normalize(x, return_norm=True, implementation=implementation)[1] == pytest.approx(
        5e19
    )


@pytest.mark.parametrize(("ord", "epsilon", "dx"), [(1, 1e-20, 1e20), (2, 1e-30, 1e15)])
def test_the_gradient_at_zero_under_a_tiny_epsilon(ord, epsilon, dx, implementation):
    options = {"ord": ord, "epsilon": epsilon, "implementation": implementation}
    both = with_gradients(functools.partial(jd.normalize, **options))
    y, gradients = both({"x": np.zeros(2, f32)}, np.array([1, 0], f32))
    np.testing.assert_allclose([y, gradients["x"]], [[0, 0], [dx, 0]], rtol=1e-5)
