import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxdeform as jd
from tests.support.harness import (
    assert_close,
    bf16,
    check,
    f16,
    f32,
    lowered_for_cuda,
    normal,
    torch_oracle,
)


def interpolate(x, size, mode, **options):
    """One axis at a time, since torch has cubics and antialiasing only in 2-D."""
    from torch.nn import functional

    for axis, length in enumerate(size, 1):
        rows = x.movedim(axis, -1)
        scaled = functional.interpolate(
            rows.reshape(1, 1, -1, rows.shape[-1]),
            (rows[..., 0].numel(), length),
            mode=f"bi{mode}",
            **options,
        )
        x = scaled.reshape(*rows.shape[:-1], length).movedim(-1, axis)
    return x


@settings(max_examples=25)
@given(
    sizes=st.lists(st.tuples(*[st.sampled_from([1, 2, 5, 6, 23])] * 2), min_size=1, max_size=3),
    mode=st.sampled_from(["linear", "cubic"]),
    aligned=st.booleans(),
    antialias=st.booleans(),
    dtype=st.sampled_from([f32, f32, bf16, f16]),
)
def test_any_geometry_against_torch(sizes, mode, aligned, antialias, dtype):
    image, size = zip(*sizes, strict=True)
    options = {"size": size, "mode": mode, "align_corners": aligned, "antialias": antialias}
    oracle = torch_oracle(functools.partial(interpolate, **options))
    check(functools.partial(jd.resize, **options), oracle, {"x": normal(0, (2, *image, 3), dtype)})


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_image_against_torch(mode, aligned, antialias):
    functional = pytest.importorskip("torch.nn.functional")
    options = {"size": (7, 45), "align_corners": aligned, "antialias": antialias}

    def theirs(x):
        return functional.interpolate(x.movedim(-1, 1), mode=f"bi{mode}", **options).movedim(1, -1)

    ours = functools.partial(jd.resize, mode=mode, **options)
    check(ours, torch_oracle(theirs), {"x": normal(0, (2, 30, 13, 3))})


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_against_jax(mode):
    x = normal(0, (2, 40, 9, 3))
    want = jax.image.resize(x, (2, 7, 20, 3), mode)
    assert_close(jd.resize(x, (7, 20), mode=mode, antialias=True), want, 1e-5)


def test_nearest_is_upsample_nearest():
    labels, x = np.arange(2**30, 2**30 + 14 * 9).reshape(14, 9, 1), normal(0, (14, 9, 2))
    ours = functools.partial(jd.resize, size=(46, 4), mode="nearest")
    same = functools.partial(jd.upsample_nearest, size=(46, 4))
    assert_array_equal(ours(labels), same(labels))
    assert_array_equal(ours(x > 0), same(x > 0))
    assert_close(*(jax.grad(lambda x, f=f: jnp.sin(f(x)).sum())(x) for f in (ours, same)), 1e-6)


def test_a_long_axis_loses_no_bits():
    stripes = (np.arange(300_001) % 2).astype(f32)[:, None]
    y = jd.resize(stripes, (900_001,), align_corners=True)
    assert_allclose(y[-4:, 0], [1, 2 / 3, 1 / 3, 0], atol=1e-6)


def test_an_infinity_reaches_only_the_outputs_that_give_it_weight():
    x = np.float32([[0], [np.inf], [2], [4]])
    assert jd.resize(x, (7,), align_corners=True).ravel().tolist() == [0, *[np.inf] * 3, 2, 3, 4]


def test_a_16_bit_gradient_is_summed_in_float32():
    gradient = jax.grad(lambda x: jd.resize(x, (30, 30)).sum())(jnp.ones((1, 1, 1), bf16))
    assert gradient.item() == 900


def test_no_derivative_scatters():
    """A GPU adds a scatter up in any order."""
    first = jax.grad(lambda x: jnp.sin(jd.resize(x, (50, 3), mode="cubic")).sum())
    for function in first, jax.grad(lambda x: jnp.sin(first(x)).sum()):
        text = lowered_for_cuda(function, normal(0, (5, 9, 2)))
        assert "stablehlo.gather" in text and "stablehlo.scatter" not in text


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"size": (2, 8, 8, 3)}, ValueError, "no batch or channels"),
        ({"size": 8}, TypeError, r"Write \(8, 8\)"),
        ({"size": (0, 8)}, ValueError, "size"),
        ({"size": (2**25, 8)}, ValueError, "up to 16,777,216"),
        ({"mode": "bilinear"}, ValueError, "mode must be one of 'linear'"),
        ({"mode": "nearest", "antialias": True}, ValueError, "neither"),
        ({"align_corners": "False"}, TypeError, "True or False"),
        ({"x": np.ones((4, 4, 3), "uint8")}, TypeError, "floating-point"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        jd.resize(**{"x": np.ones((2, 4, 4, 3)), "size": (8, 8)} | change)
