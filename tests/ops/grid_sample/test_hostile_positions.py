"""NaN and huge positions, in every mode, padding and unit."""

import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdeform as jd
from tests.support.harness import ON_GPU, thorough, with_gradients

X = np.arange(12, dtype="float32").reshape(3, 4, 1)
UNITS = {
    "pixels": functools.partial(jd.grid_sample, normalized=False),
    "flow": lambda x, grid, **options: jd.warp(x, grid, **options),
    "normalized": jd.grid_sample,
    "aligned": functools.partial(jd.grid_sample, align_corners=True),
}
RULES = itertools.product(
    ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection", "wrap"]
)
QUICK = ("bilinear", "border"), ("bicubic", "reflection")
every_rule = pytest.mark.parametrize(
    ("mode", "padding"), [rule if rule in QUICK else thorough(*rule) for rule in RULES]
)
HUGE = 3e9, -3e9, 1e20, np.inf, -np.inf


def in_every_unit(implementation, mode, padding, grid):
    """The outputs, and the gradients of their sums to the grid, with the units stacked."""

    def sample(grids):
        options = {"mode": mode, "padding_mode": padding, "implementation": implementation}
        pairs = zip(UNITS.values(), grids, strict=True)
        return jax.numpy.stack([function(X, own, **options) for function, own in pairs])

    grids = np.stack([grid] * len(UNITS))
    y, gradients = with_gradients(sample)({"grids": grids}, np.ones((*grids.shape[:3], 1), "f4"))
    return np.asarray(y)[..., 0], np.asarray(gradients["grids"])


@every_rule
def test_nan_reaches_its_own_output_and_a_huge_position_has_no_slope(mode, padding, kernels):
    """With optimisations on, since it was one of XLA's that turned a NaN into a number."""
    grid = np.full((3, 4, 2), 0.25, "float32")
    grid[0, 1, 0] = grid[0, 2, 1] = np.nan
    grid.reshape(12, 2)[4:9, 0] = HUGE
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        both = [in_every_unit(i, mode, padding, grid) for i in ("xla", kernels)]
    finally:
        jax.config.update("jax_disable_most_optimizations", not ON_GPU)

    unknown = np.isnan(grid).any(-1)
    for y, slopes in both:
        assert_array_equal(np.isnan(y), [unknown] * len(UNITS))
        assert_array_equal(slopes.reshape(-1, 12, 2)[:, 4:9, 0], 0)
    for on_xla, on_kernels in zip(*both, strict=True):
        assert_allclose(on_kernels[:, ~unknown], on_xla[:, ~unknown], atol=1e-4)


def test_a_position_that_is_bounded_before_it_is_scaled_has_no_slope(implementation):
    """Between two pixels, 1e9 of these units are only 5e8 pixels."""
    options = {"padding_mode": "wrap", "align_corners": True, "implementation": implementation}
    slope = jax.grad(lambda grid: jd.grid_sample(X[:, :2], grid, **options).sum())
    assert slope(np.float32([[1.5e9, 0]]))[0, 0] == 0
