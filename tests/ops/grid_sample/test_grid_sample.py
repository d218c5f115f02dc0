import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxdeform as jd
from tests.support import reference
from tests.support.harness import (
    ON_GPU,
    assert_close,
    bf16,
    check,
    check_large,
    f16,
    f32,
    needs_gpu,
    normal,
    off_the_grid,
    torch_oracle,
    wide,
    with_gradients,
)
from tests.support.routes import (
    COLUMNS,
    SCATTER,
    on,
    to_image,
)


def inputs(shape, out, dtype=f32, align_corners=False, **_):
    sizes = np.array(shape[-2:0:-1])
    positions = off_the_grid((shape[0], *out, len(out)), sizes, margin=2 * sizes)
    grid = (positions - (sizes - 1) / 2) * 2 / np.maximum(sizes - align_corners, 1)
    return {"x": normal(0, shape, dtype), "grid": grid.astype(f32)}


def options(mode="bilinear", padding_mode="zeros", align_corners=False):
    return {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}


small = pytest.mark.parametrize(
    ("shape", "dtype", "more"),
    [
        ((2, 5, 7, 3), bf16, options()),
        ((2, 5, 7, 16), f16, options(padding_mode="border", align_corners=True)),
        ((2, 4, 3, 5, 2), f32, options(padding_mode="reflection")),
        ((2, 1, 6, 5), f32, options(padding_mode="reflection", align_corners=True)),
        ((2, 3, 4, 5, 1), f32, options("nearest", align_corners=True)),
        ((2, 5, 7, 3), f32, options("nearest", "reflection")),
    ],
)


@small
def test_matches_the_loop(shape, dtype, more, implementation):
    function = functools.partial(jd.grid_sample, **more, implementation=implementation)
    arrays = inputs(shape, (9, 11, 2)[: len(shape) - 2], dtype, **more)
    oracle = functools.partial(reference.grid_sample, **more)
    check(function, oracle, arrays, route=on(implementation, COLUMNS | SCATTER))


@hypothesis.settings(max_examples=6 if ON_GPU else 2)
@hypothesis.given(
    image=st.lists(st.integers(1, 5), min_size=2, max_size=3),
    channels=st.integers(1, 12),
    more=st.builds(
        options,
        st.sampled_from(["bilinear", "nearest"]),
        st.sampled_from(["zeros", "border", "reflection"]),
        st.booleans(),
    ),
)
def test_any_geometry_matches_the_loop(image, channels, more, implementation):
    function = functools.partial(jd.grid_sample, **more, implementation=implementation)
    arrays = inputs((2, *image, channels), (4, 3, 2)[: len(image)], **more)
    check(function, functools.partial(reference.grid_sample, **more), arrays)


@small
def test_the_loop_matches_torch(shape, dtype, more):
    functional = pytest.importorskip("torch.nn.functional")

    def torch(x, grid):
        return functional.grid_sample(x.movedim(-1, 1), grid, **more).movedim(1, -1)

    arrays = wide(inputs(shape, (9, 11, 2)[: len(shape) - 2], dtype, **more))
    cotangent = wide(normal(2, (*arrays["grid"].shape[:-1], shape[-1])))
    want = torch_oracle(torch)(arrays, cotangent)
    assert_close(reference.grid_sample(arrays, cotangent, **more), want, 1e-12)


@pytest.mark.parametrize(
    ("more", "values", "slopes"),
    [
        (options(), [0, 5, 10, 15, 20, 30, 40, 20], [0, 10, 10, 10, 20, 20, -40, -40]),
        (options("nearest"), [0, 10, 10, 10, 20, 40, 40, 40], [0] * 8),
        (
            options("bilinear", "border"),
            [10, 10, 10, 15, 20, 30, 40, 40],
            [0, 0, 0, 10, 20, 20, 0, 0],
        ),
        (
            options("bilinear", "reflection"),
            [30, 15, 10, 15, 20, 30, 40, 30],
            [-20, -10, 0, 10, 20, 20, 0, -20],
        ),
    ],
)
def test_worked_values_on_a_row(more, values, slopes, implementation):
    """With aligned corners and three pixels, a grid coordinate is the position less one."""
    positions = np.array([-1.5, -0.5, 0, 0.5, 1, 1.5, 2, 2.5], f32)
    arrays = {"x": np.array([10, 20, 40], f32).reshape(1, 3, 1)}
    arrays["grid"] = np.stack([positions - 1, 0 * positions], -1)[None]
    more = {**more, "align_corners": True, "implementation": implementation}
    y, gradients = with_gradients(functools.partial(jd.grid_sample, **more))(
        arrays, jnp.ones((1, 8, 1))
    )
    assert_array_equal([y.ravel(), gradients["grid"][0, :, 0]], [values, slopes])


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(("padding_mode", "far"), [("zeros", 0), ("border", 1), ("reflection", 1)])
def test_huge_positions_and_nan(mode, padding_mode, far, implementation):
    grid = jnp.array([[[np.inf, 0], [0, -np.inf], [1e20, -3e9], [np.nan, 0], [0, 0]]], f32)
    more = options(mode, padding_mode) | {"implementation": implementation}
    assert_array_equal(
        jd.grid_sample(jnp.ones((4, 3, 1)), grid, **more).ravel(), [far] * 3 + [np.nan, 1]
    )


def test_a_nan_position_has_a_nan_gradient_and_gives_the_image_none(implementation):
    both = with_gradients(functools.partial(jd.grid_sample, implementation=implementation))
    arrays = {"x": jnp.ones((2, 2, 1)), "grid": jnp.full((1, 1, 2), jnp.nan)}
    _, gradients = both(arrays, jnp.ones((1, 1, 1)))
    assert np.isnan(gradients["grid"]).all() and not gradients["x"].any()


def test_the_hessian(implementation):
    x = jnp.array([[0.0, 0.0], [0.0, 1.0]])[..., None]

    def value(point):
        options = {"align_corners": True, "implementation": implementation}
        return jd.grid_sample(x, point[None, None], **options).sum()

    hessian = jax.jit(jax.jacrev(jax.grad(value)))(jnp.array([0.1, 0.2]))
    assert_allclose(hessian, [[0, 0.25], [0.25, 0]], atol=1e-7)


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "more"),
    [
        ((3, 300, 301, 3), bf16, options()),
        ((1, 40, 41, 43, 1), f32, options(padding_mode="border")),
        ((2, 45, 81, 64), f16, options(padding_mode="border")),
        ((2, 17, 19, 21, 5), f32, options(padding_mode="reflection", align_corners=True)),
    ],
)
def test_large_shapes_match_float64_and_repeat_exactly(shape, dtype, more, kernels):
    arrays = inputs(shape, shape[1:-1], dtype, **more)
    route = COLUMNS | to_image(functools.partial(jd.grid_sample, **more), arrays)
    check_large(functools.partial(jd.grid_sample, **more), arrays, kernels, route)


@pytest.mark.parametrize(
    ("width", "coordinate", "pixel"), [(100, -0.42, 29), (224, -0.43749997, 62)]
)
def test_near_ties_break_as_in_torch(width, coordinate, pixel, implementation):
    x, grid = np.arange(width, dtype=f32).reshape(1, -1, 1), np.array([[[coordinate, 0]]], f32)
    assert jd.grid_sample(x, grid, mode="nearest", implementation=implementation).item() == pixel


@pytest.mark.parametrize("padding_mode", ["zeros", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_positions_at_a_pixel_s_edge_round_step_by_step(
    padding_mode, align_corners, implementation
):
    """On the row `i * i`, the slope tells which cell a sample fell into."""
    width, one = 1920, np.float32(1)
    scale = np.float32((width - align_corners) / 2)
    centres = ((np.arange(1, width - 1) + 0.5 * (not align_corners)) / scale - 1).astype(f32)
    grid = np.concatenate([centres, np.nextafter(centres, one), np.nextafter(centres, -one)])
    cells = np.floor((grid + one) * scale - np.float32(0.5 * (not align_corners)))

    more = options("bilinear", padding_mode, align_corners) | {"implementation": implementation}
    x = np.arange(width, dtype=f32).reshape(1, -1, 1) ** 2
    both = with_gradients(functools.partial(jd.grid_sample, x, **more))
    _, gradients = both(
        {"grid": np.stack([grid, 0 * grid], -1)[None]}, np.ones((1, len(grid), 1), f32)
    )
    assert_array_equal(np.round((gradients["grid"][0, :, 0] / scale - 1) / 2), cells)
