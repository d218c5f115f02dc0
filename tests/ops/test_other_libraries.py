"""The calls that the manual's page on resampling says are the same."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxdeform as jd
from tests.support.harness import assert_close, f32, normal, off_the_grid

X = normal(0, (9, 12))
AT = off_the_grid((40, 2), np.array(X.shape), 14).astype(f32)


def test_scipy_s_zoom():
    got = jd.resize(X[..., None], (18, 24), align_corners=True)
    assert_close(got[..., 0], ndimage.zoom(X, 2, order=1), 1e-6)


def test_jax_s_resize():
    got = jd.resize(X[..., None], (4, 17), antialias=True)
    assert_close(got[..., 0], jax.image.resize(X, (4, 17), "linear"), 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mode", "in_jax", "options"),
    [
        ("grid-constant", "constant", {}),
        ("nearest", "nearest", {"padding_mode": "border"}),
        ("reflect", "reflect", {"padding_mode": "reflection"}),
        ("mirror", "mirror", {"padding_mode": "reflection", "align_corners": True}),
        ("grid-wrap", "wrap", {"padding_mode": "wrap"}),
    ],
)
def test_the_names_of_the_modes(mode, in_jax, options):
    want = jax.scipy.ndimage.map_coordinates(X, list(AT.T), 1, in_jax)
    assert_close(jd.ndimage.map_coordinates(X, AT.T, order=1, mode=mode), want, 1e-6)
    got = jd.grid_sample(X[..., None], AT[:, ::-1], normalized=False, **options)
    assert_close(got[:, 0], want, 1e-6)
