import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxdeform as jd
from jaxdeform._ops.resize.config import Step
from jaxdeform._ops.resize.kernels import Strips
from tests.support import routes
from tests.support.harness import (
    assert_close,
    bf16,
    cases,
    check,
    check_large,
    f16,
    f32,
    lowered_for_cuda,
    needs_gpu,
    normal,
    torch_oracle,
    xla_oracle,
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


def kernel_case(x, size, steps, dtype=f32, **options):
    return {"x": normal(0, x, dtype)}, {"size": size, "mode": "linear"} | options, steps


# Each with the axes of its forward pass's steps. XLA takes those in a list.
KERNEL_CASES = {
    "both-axes": kernel_case((2, 5, 4, 19), (11, 9), [(0, 1)]),
    "vectors": kernel_case((2, 9, 7, 16), (4, 15), [(0, 1)], bf16, align_corners=True),
    "pixels-that-no-output-reads": kernel_case((1, 23, 3), (3,), [(0,)], f16),
    "cubic": kernel_case((1, 3, 4, 2), (13, 14), [(1,), (0,)], bf16, mode="cubic"),
    "volume": kernel_case((2, 3, 2, 4, 1), (9, 5, 7), [(1, 2), (0,)]),
    "one-axis-stays": kernel_case((1, 3, 2, 4, 2), (5, 2, 7), [(0,), (2,)]),
    "many-taps": kernel_case((1, 150, 2, 2), (2, 140), [[0], (1,)], bf16, antialias=True),
    "all-on-xla": kernel_case((1, 150, 2), (2,), [[0]], f16, antialias=True),
}


@cases(KERNEL_CASES)
def test_the_kernels_against_torch(case, kernels):
    arrays, options, steps = case
    function = functools.partial(jd.resize, **options)
    taken = routes.selected(function, arrays).forward
    assert [step.axes if step.strips else list(step.axes) for step in taken] == steps
    on_kernels = functools.partial(function, implementation=kernels)
    assert jax.eval_shape(on_kernels, **arrays).dtype == arrays["x"].dtype
    check(on_kernels, torch_oracle(functools.partial(interpolate, **options)), arrays)


@given(
    sizes=st.lists(st.tuples(*[st.integers(1, 12)] * 2), min_size=1, max_size=3),
    mode=st.sampled_from(["linear", "cubic", "nearest"]),
    channels=st.sampled_from([1, 3, 4]),
)
def test_any_geometry_on_the_kernels(sizes, mode, channels, kernels):
    image, size = zip(*sizes, strict=True)
    function = functools.partial(jd.resize, size=size, mode=mode)
    arrays = {"x": normal(0, (2, *image, channels))}
    check(functools.partial(function, implementation=kernels), xla_oracle(function), arrays)


def test_a_strip_that_ends_past_the_last_row(kernels):
    function, arrays = functools.partial(jd.resize, size=(7, 7)), {"x": normal(0, (2, 5, 4, 3))}
    steps = (Step((0, 1), Strips(width=1, rows=3, rows_in_flight=2, taps_in_flight=2)),)
    in_strips = routes.changed(function, arrays, forward=steps, backward=steps)
    check(functools.partial(function, implementation=in_strips), xla_oracle(function), arrays)


@needs_gpu
@pytest.mark.parametrize(
    ("x", "size", "dtype", "options"),
    [
        ((3, 67, 91, 19), (269, 361), f32, {}),
        ((4, 101, 99, 136), (203, 197), bf16, {"align_corners": True}),
        ((2, 700, 901, 3), (99, 224), f16, {"antialias": True, "mode": "cubic"}),
        ((2, 41, 39, 43, 1), (101, 99, 131), f32, {}),
    ],
)
def test_large(x, size, dtype, options, kernels):
    function = functools.partial(jd.resize, size=size, **options)
    check_large(function, {"x": normal(0, x, dtype)}, kernels, routes.STRIPS)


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


def test_an_infinity_reaches_only_the_outputs_that_give_it_weight(implementation):
    x = np.float32([[0, np.inf, 2, 4], [0, 0, 0, 0]])[..., None]
    y = jd.resize(x, (3, 7), align_corners=True, implementation=implementation)[..., 0]
    assert y[::2].tolist() == [[0, *[np.inf] * 3, 2, 3, 4], [0] * 7]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_gives_no_weight_to_a_pixel_at_the_edge_of_its_reach(mode):
    """From 15 pixels to 9, pixel 7 is a whole number of steps from each output's centre."""
    x = np.where(np.arange(15) == 7, np.nan, 1)[:, None]
    assert np.isnan(jd.resize(x, (9,), mode=mode, antialias=True)).nonzero()[0].tolist() == [4]


@pytest.mark.parametrize(
    ("x", "size", "warns"),
    [
        ((2, 3, 32, 32), (64, 64), True),
        ((1, 19, 128, 256), (512, 1024), True),
        ((1, 16, 20, 24), (32, 40, 48), True),
        ((2, 3, 5, 256), (6, 10), False),  # the top of a pyramid
        ((1, 64, 64), (64, 64), False),  # a pooled strip
        ((2, 8, 100, 3), (64, 64), False),
    ],
)
def test_a_channels_first_image_gets_a_warning(x, size, warns, recwarn):
    jax.eval_shape(lambda x: jd.resize(x, size), jax.ShapeDtypeStruct(x, f32))
    assert ["channels-first" in str(each.message) for each in recwarn] == [True] * warns


def test_a_16_bit_gradient_is_summed_in_float32(implementation):
    gradient = jax.grad(lambda x: jd.resize(x, (30, 30), implementation=implementation).sum())
    assert gradient(jnp.ones((1, 1, 1), bf16)).item() == 900


def test_no_derivative_scatters():
    """A GPU adds a scatter up in any order."""
    options = {"size": (50, 3), "mode": "cubic", "implementation": "xla"}
    first = jax.grad(lambda x: jnp.sin(jd.resize(x, **options)).sum())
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
