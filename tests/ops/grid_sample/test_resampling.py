"""Bicubic, fill and wrap, positions in pixels, flows, labels, broadcasting and affine grids."""

import functools
import importlib
import itertools
import re

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import jaxdeform as jd
from tests.support.harness import (
    assert_close,
    bf16,
    check,
    check_large,
    f16,
    f32,
    lowered_for_cuda,
    needs_gpu,
    normal,
    off_the_grid,
    thorough,
    torch_oracle,
    wide,
    with_gradients,
    xla_oracle,
)
from tests.support.routes import COLUMNS, IN_PARTS, on, to_image

MODES, PADDINGS = ["bilinear", "bicubic", "nearest"], ["zeros", "wrap", "border", "reflection"]


def tap_weight(mode, distance):
    d, a = abs(distance), -0.75
    if mode != "bicubic":
        return max(1 - d, 0) if mode == "bilinear" else d < 0.5
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    return near if d <= 1 else far if d < 2 else 0


def loop(mode="bilinear", padding_mode="zeros", fill_value=0, align_corners=False):
    """An oracle for a grid in pixels: NumPy pads the image, and slopes are central differences."""
    mirror = "reflect" if align_corners else "symmetric"
    padding = {"zeros": "constant", "border": "edge", "reflection": mirror}.get(
        padding_mode, "wrap"
    )

    def taps(position, sizes):
        """Each one's pixel, with a negative index where that is outside, and its weight."""
        axes = [
            [
                (np.pad(np.arange(n) + 1, 99, padding)[99 + i] - 1, tap_weight(mode, p - i))
                for i in range(int(np.floor(p)) - 1, int(np.floor(p)) + 3)
            ]
            for p, n in zip(position[::-1], sizes, strict=True)
        ]
        used = ([tap for tap in axis if tap[1]] for axis in axes)
        pairs = (zip(*corner, strict=True) for corner in itertools.product(*used))
        return [(pixel, np.prod(weights)) for pixel, weights in pairs]

    def read(image, position):
        found = taps(position, image.shape[:-1])
        zero = np.zeros(image.shape[-1])
        return sum((w * (fill_value if min(p) < 0 else image[p]) for p, w in found), zero)

    def oracle(arrays, cotangent):
        x, grid = arrays["x"], arrays["grid"]
        y, dx, dgrid = map(np.zeros_like, (cotangent, x, grid))
        for sample in np.ndindex(grid.shape[:-1]):
            image, position, dy = x[sample[0]], grid[sample], cotangent[sample]
            y[sample] = read(image, position)
            for pixel, weight in taps(position, image.shape[:-1]):
                dx[sample[0]][pixel] += (min(pixel) >= 0) * weight * dy
            for axis, step in enumerate(1e-5 * np.eye(len(position))):
                change = read(image, position + step) - read(image, position - step)
                dgrid[sample][axis] = change @ dy / 2e-5
        return y, {"x": dx, "grid": dgrid * (abs(dgrid) > 1e-8)}

    return oracle


def in_pixels(shape, points, dtype=f32):
    sizes = np.array(shape[-2:0:-1])
    grid = off_the_grid((shape[0], points, len(sizes)), sizes, margin=sizes)
    grid[:, ::2] = off_the_grid(grid[:, ::2].shape, sizes, margin=1)
    return {"x": normal(0, shape, dtype), "grid": grid.astype(f32)}


def check_in_pixels(shape, dtype, options, implementation, points=24):
    function = functools.partial(jd.grid_sample, normalized=False, **options)
    arrays = in_pixels(shape, points, dtype)
    route = on(implementation, COLUMNS | to_image(function, arrays))
    on_route = functools.partial(function, implementation=implementation)
    check(on_route, loop(**options), arrays, route=route)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 5, 7, 3), f32, {"mode": "bicubic", "padding_mode": "reflection"}),
        ((2, 4, 3, 16), bf16, {"fill_value": -3}),
        ((2, 3, 4, 2, 2), f16, {"padding_mode": "wrap"}),
        thorough((1, 45, 40, 1), f32, {"mode": "bicubic", "fill_value": 2.5}),
        thorough((1, 30, 9, 40), bf16, {"mode": "bicubic", "padding_mode": "wrap"}),
        thorough((1, 5, 9, 8, 2), f32, {"mode": "bicubic", "padding_mode": "border"}),
    ],
)
def test_matches_the_loop(shape, dtype, options, implementation):
    check_in_pixels(shape, dtype, options, implementation)


@pytest.mark.thorough
@hypothesis.settings(max_examples=8)
@hypothesis.given(
    image=st.tuples(st.integers(2, 6), st.integers(1, 6)),
    channels=st.integers(1, 9),
    mode=st.sampled_from(MODES),
    padding_mode=st.sampled_from(PADDINGS),
    align_corners=st.booleans(),
)
def test_any_geometry(image, channels, mode, padding_mode, align_corners, implementation):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check_in_pixels((2, *image, channels), f32, options, implementation)


@pytest.mark.parametrize(
    ("padding_mode", "values"),
    [("zeros", [14.0625, -0.9375]), ("border", [13.125, 10]), ("reflection", [13.125, 13.125])],
)
def test_worked_bicubic_values(padding_mode, values, implementation):
    x, grid = (
        np.float32([10, 20, 40, 80]).reshape(1, 4, 1),
        np.float32([[0, 0], [-0.5, 0], [-1.5, 0]]),
    )
    options = {"mode": "bicubic", "padding_mode": padding_mode, "implementation": implementation}
    assert_array_equal(jd.grid_sample(x, grid, **options).ravel(), [27.1875, *values])


@pytest.mark.parametrize(
    ("padding_mode", "align_corners"),
    [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)],
)
def test_bicubic_matches_torch(padding_mode, align_corners):
    functional = pytest.importorskip("torch.nn.functional")
    options = {"mode": "bicubic", "padding_mode": padding_mode, "align_corners": align_corners}

    def torch(x, grid):
        return functional.grid_sample(x.movedim(-1, 1), grid, **options).movedim(1, -1)

    arrays = {"x": normal(0, (2, 5, 7, 3)), "grid": normal(1, (2, 9, 8, 2), scale=1.5)}
    check(functools.partial(jd.grid_sample, **options), torch_oracle(torch), arrays)


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        ("grid-constant", {"fill_value": 7}),
        ("grid-wrap", {"padding_mode": "wrap"}),
        ("nearest", {"padding_mode": "border"}),
        ("reflect", {"padding_mode": "reflection"}),
        ("mirror", {"padding_mode": "reflection", "align_corners": True}),
    ],
)
def test_matches_scipy(theirs, options):
    x, grid = (array[0] for array in in_pixels((1, 4, 5, 6, 1), 200).values())
    for order, mode in enumerate(["nearest", "bilinear"]):
        want = ndimage.map_coordinates(wide(x[..., 0]), grid.T[::-1], None, order, theirs, 7)
        got = jd.grid_sample(x, grid, mode=mode, normalized=False, **options)
        assert_close(got[:, 0], want, 1e-6)


@pytest.mark.filterwarnings("ignore")
def test_all_of_onnx_s_node_tests():
    onnx = pytest.importorskip("onnx")
    from onnx.backend.test.case import node

    for name in "gridsample", "affinegrid":  # importing one builds its cases
        importlib.import_module(f"{node.__name__}.{name}")
    cases = [c for c in node._NodeTestCases if len(c.model.graph.node) == 1]
    cases = [c for c in cases if c.model.graph.node[0].op_type in ("GridSample", "AffineGrid")]
    assert len(cases) >= 20
    for case in cases:
        ((inputs, (want,)),), (op,) = case.data_sets, case.model.graph.node
        given = {a.name: onnx.helper.get_attribute_value(a) for a in op.attribute}
        aligned = bool(given.get("align_corners"))
        if op.op_type == "AffineGrid":
            got = jd.affine_grid(inputs[0], inputs[1][2:], align_corners=aligned)
        else:
            mode = given.get("mode", b"linear").decode()
            options = {"mode": mode if mode == "nearest" else f"bi{mode}", "align_corners": aligned}
            options["padding_mode"] = given.get("padding_mode", b"zeros").decode()
            got = np.moveaxis(
                jd.grid_sample(np.moveaxis(inputs[0], 1, -1), inputs[1], **options), -1, 1
            )
        assert_allclose(got, want, 1e-3, 1e-4, err_msg=case.name)


@pytest.mark.parametrize("fill", [-1.0, np.nan, np.inf])
def test_the_fill_is_exact_outside_and_absent_inside(fill, implementation):
    x = np.float32([10, 20, 40]).reshape(1, 3, 1)
    grid = np.float32([[2, 0], [0.3, 0], [-7.3, 0.1], [np.inf, 0], [np.nan, 0]])
    options = {"fill_value": fill, "normalized": False, "implementation": implementation}
    both = with_gradients(functools.partial(jd.grid_sample, x, **options))
    y, gradients = both({"grid": grid}, np.ones((5, 1), f32))
    assert_array_equal(y[:, 0], np.float32([40, 13, fill, fill, np.nan]))
    assert_array_equal(gradients["grid"][1:4, 0], [10, 0, 0])


@pytest.mark.parametrize(
    ("mode", "padding_mode"),
    [("bilinear", "wrap"), thorough("bicubic", "reflection"), thorough("bicubic", "border")],
)
def test_huge_positions_stay_inside_and_nan_in_its_output(mode, padding_mode, implementation):
    options = {"mode": mode, "padding_mode": padding_mode, "implementation": implementation}
    grid = np.float32([[np.inf, 0], [0, -np.inf], [1e20, -3e9], [np.nan, 0]])
    both = with_gradients(functools.partial(jd.grid_sample, grid=grid, **options))
    y, gradients = both({"x": np.ones((4, 3, 1), f32)}, np.ones((4, 1), f32))
    assert_allclose([*y.ravel(), gradients["x"].sum()], [1, 1, 1, np.nan, 3], 1e-6)


@pytest.mark.parametrize(
    "options",
    [{"fill_value": 2}, {"padding_mode": "reflection"}, thorough({"mode": "bicubic"})],
)
def test_a_flow_is_a_grid_from_each_pixel(options, implementation):
    own = np.stack(np.indices((4, 5))[::-1], -1)[None]
    flow = off_the_grid((2, 4, 5, 2), np.zeros(2, int), margin=6).astype(f32)

    def oracle(arrays, cotangent):
        y, gradients = loop(**options)({"x": arrays["x"], "grid": arrays["flow"] + own}, cotangent)
        return y, {"x": gradients["x"], "flow": gradients["grid"]}

    function = functools.partial(jd.warp, **options, implementation=implementation)
    check(function, oracle, {"x": normal(0, (2, 4, 5, 3)), "flow": flow})


def test_a_small_flow_is_exact_on_a_long_row(implementation):
    x = (np.arange(20_000) % 2).astype(f32).reshape(1, -1, 1)
    flow = np.broadcast_to(np.float32([2**-20, 0]), (1, 20_000, 2))
    assert jd.warp(x, flow, implementation=implementation)[0, -2, 0] == 2**-20


@pytest.mark.parametrize(
    ("values", "fill"),
    [
        (np.int32([-(2**31), 2**31 - 1, 2**24 + 1]), -1),
        (np.uint8([0, 255, 129]), 254),
        (np.array([True, False, False]), True),
    ],
)
def test_labels_come_back_exactly(values, fill, implementation):
    x = np.stack([values, values[::-1]], -1)[None]
    grid = np.float32([[1.4, 0], [0, 0.2], [1.5, 0], [3, 0], [np.nan, 0]])
    options = {"mode": "nearest", "normalized": False, "implementation": implementation}
    want = np.array([*x[0, [1, 0, 2]], *[[fill, fill]] * 2], values.dtype)
    assert_array_equal(jd.grid_sample(x, grid, fill_value=fill, **options), want, strict=True)


@pytest.mark.parametrize(
    ("images", "flows"),
    [((1,), (3,)), ((3,), (1,)), thorough((2, 3), (2, 1)), thorough((2, 1), (1, 3))],
)
def test_a_batch_axis_of_one_broadcasts(images, flows, implementation):
    batch = np.broadcast_shapes(images, flows)

    def copied(x, flow, implementation):
        x, flow = (jnp.broadcast_to(a, (*batch, *a.shape[-3:])) for a in (x, flow))
        return jd.warp(x, flow, implementation=implementation)

    arrays = {"x": normal(0, (*images, 4, 5, 3)), "flow": normal(1, (*flows, 4, 5, 2))}
    check(functools.partial(jd.warp, implementation=implementation), xla_oracle(copied), arrays)


@pytest.mark.parametrize(("images", "grids"), [(1, 77), (77, 1)])
def test_the_kernels_copy_nothing_to_broadcast(images, grids):
    x, grid = np.zeros((images, 5, 7, 3), f32), np.zeros((grids, 11, 2), f32)
    text = lowered_for_cuda(functools.partial(jd.grid_sample, implementation="pallas"), x, grid)
    assert "mosaic" in text and not re.search(r"broadcast_in_dim.*-> tensor<77x", text)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(3, 5), (2, 4, 3)])
def test_affine_grid_matches_torch(size, align_corners):
    functional = pytest.importorskip("torch.nn.functional")
    ours = functools.partial(jd.affine_grid, size=size, align_corners=align_corners)
    oracle = torch_oracle(lambda theta: functional.affine_grid(theta, (2, 1, *size), align_corners))
    check(ours, oracle, {"theta": normal(0, (2, len(size), len(size) + 1))})


def test_an_affine_grid_is_float32_and_zero_on_an_axis_of_one():
    grid = jd.affine_grid(jnp.eye(2, 3, dtype=bf16), np.array([1, 3]), align_corners=True)
    assert_array_equal(grid, np.float32([[[-1, 0], [0, 0], [1, 0]]]), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((4, 4, 1), "int32")}, 'for labels pass mode="nearest"'),
        ({"x": np.zeros((4, 4, 1), bool), "mode": "bicubic"}, "its dtype is bool"),
        ({"x": np.zeros((4, 4, 1), "uint8"), "mode": "nearest", "fill_value": -1}, "cannot hold"),
        ({"x": np.zeros((4, 4, 1), "int32"), "mode": "nearest", "fill_value": 0.5}, "cannot hold"),
        (
            {"x": np.zeros((4, 4, 1), "int8"), "mode": "nearest", "fill_value": np.nan},
            "cannot hold",
        ),
        ({"x": np.zeros((4, 4, 1), f16), "fill_value": 1e6}, "float16 cannot hold"),
        ({"fill_value": 1, "padding_mode": "border"}, 'needs padding_mode="zeros"'),
        ({"fill_value": (1, 2, 3)}, "fill_value must be a number"),
        ({"flow": np.zeros((4, 5, 2), f32)}, "its size (4, 4)"),
        ({"flow": np.zeros((2, 4, 4), f32)}, "Is it channels-first?"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jd.warp(**{"x": np.zeros((4, 4, 1), f32), "flow": np.zeros((4, 4, 2), f32)} | change)


def test_affine_grid_refuses_torch_s_size_and_a_square_matrix():
    with pytest.raises(ValueError, match="Leave out torch's batch and channels"):
        jd.affine_grid(np.zeros((1, 2, 3), f32), (1, 3, 8, 8))
    with pytest.raises(ValueError, match=r"theta must end in \(2, 3\)"):
        jd.affine_grid(np.eye(3, dtype=f32), (8, 8))


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3, 200, 201, 3), f32, {"mode": "bicubic", "fill_value": 1}),
        ((1, 90, 81, 40), bf16, {"mode": "bicubic", "padding_mode": "reflection"}),
        ((1, 40, 41, 43, 1), f16, {"mode": "bicubic", "padding_mode": "wrap"}),
    ],
)
def test_large_shapes_match_float64_and_repeat_exactly(shape, dtype, options, kernels):
    flow = normal(1, (*shape[:-1], len(shape) - 2), scale=3)
    arrays = {"x": normal(0, shape, dtype), "flow": flow}
    check_large(functools.partial(jd.warp, **options), arrays, kernels, COLUMNS | IN_PARTS)
