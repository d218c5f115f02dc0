"""A `fill_value` for each channel, and one that is traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdeform as jd
from tests.support.harness import assert_close, bf16, f32, normal, off_the_grid, thorough

MEAN = 0.485, 0.456, 0.406


@pytest.mark.parametrize(
    ("op", "mode", "images", "grids"),
    [
        (jd.warp, "bilinear", 2, 2),
        thorough(jd.grid_sample, "bicubic", 1, 2),
        thorough(jd.warp, "nearest", 2, 1),
    ],
)
def test_it_is_what_a_border_of_that_colour_gives(op, mode, images, grids, implementation):
    options = {"mode": mode} | ({} if op is jd.warp else {"normalized": False})
    own = np.stack(np.indices((4, 5))[::-1], -1)[None] * (op is jd.warp)
    grid = off_the_grid((grids, 4, 5, 2), np.array([5, 4]), 2) - own
    arrays = normal(0, (images, 4, 5, 3)), grid.astype(f32), np.float32(MEAN)

    def filled(x, grid, fill):
        return op(x, grid, fill_value=fill, **options, implementation=implementation)

    def framed(x, grid, fill):
        frame = jnp.broadcast_to(fill, (images, 16, 17, 3)).at[:, 6:-6, 6:-6].set(x)
        return jd.grid_sample(
            frame, grid + own + 6, mode=mode, normalized=False, implementation="xla"
        )

    def both(function):
        return jax.jit(
            lambda *a: (
                function(*a),
                jax.grad(lambda *a: jnp.sin(function(*a)).sum(), (0, 1, 2))(*a),
            )
        )

    assert_close(both(filled)(*arrays), both(framed)(*arrays), 1e-5)


@pytest.mark.parametrize("form", [tuple, list, np.array, jnp.array, "traced"])
def test_every_form_is_exact_outside_and_absent_inside(form):
    x, grid = np.ones((2, 2, 3), jnp.dtype(bf16)), np.float32([[0, 0.5], [9, 0], [-0.5, 0]])
    sample, fill = (
        functools.partial(jd.grid_sample, x, grid, normalized=False),
        (3.0, np.inf, np.nan),
    )
    y = jax.jit(sample)(fill_value=fill) if form == "traced" else sample(fill_value=form(fill))
    assert y.dtype == bf16
    assert_array_equal(y.astype(f32), [[1, 1, 1], fill, [2, np.inf, np.nan]])


def test_labels_take_one_for_each_channel_and_a_traced_one():
    x, grid = np.full((1, 1, 2), 2**30 + 1, "int32"), np.float32([[0, 0], [9, 0]])
    sample = functools.partial(jd.grid_sample, x, grid, mode="nearest")
    assert sample(fill_value=(-1, 7)).tolist() == [[2**30 + 1] * 2, [-1, 7]]
    assert jax.jit(sample)(fill_value=-5)[1].tolist() == [-5, -5]
    with pytest.raises(TypeError, match="A traced fill_value must be int32"):
        jax.jit(sample)(fill_value=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fill_value": MEAN[:2]}, "one for each of x's 3 channels"),
        ({"fill_value": "0"}, "must be a real number"),
        ({"fill_value": None}, "must be a real number"),
        ({"fill_value": MEAN, "padding_mode": "wrap"}, 'needs padding_mode="zeros"'),
    ],
)
def test_a_bad_one_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.warp(np.ones((2, 2, 3), f32), np.ones((2, 2, 2), f32), **options)
