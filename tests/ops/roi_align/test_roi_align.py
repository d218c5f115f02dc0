import dataclasses
import functools
import importlib
import math

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxdeform as jd
from jaxdeform._runtime.op import AsIfLarge
from jaxdeform._shapes.indexing import span_of
from tests.support import reference
from tests.support.harness import (
    ON_GPU,
    assert_close,
    bf16,
    cases,
    check,
    check_large,
    f16,
    f32,
    kernels_in,
    lowered_for_cuda,
    needs_gpu,
    normal,
    thorough,
    torch_oracle,
    wide,
    with_gradients,
)
from tests.support.routes import ROI, TO_MAPS, changed, on, selected


@dataclasses.dataclass
class Pool:
    sizes: tuple
    finest: float = 1.0
    output_size: tuple = (2, 3)
    boxes: int = 5
    channels: int = 4
    dtype: str = f32
    sampling_ratio: int | None = None
    aligned: bool = True
    offset: bool = False
    levels: bool = False
    spread: float = 1.0  # of the boxes over the image

    @property
    def scales(self):
        return tuple(self.finest / 2**level for level in range(len(self.sizes)))

    @property
    def options(self):
        levels = np.random.default_rng(3).integers(len(self.sizes), size=(2, self.boxes))
        options = {"sampling_ratio": self.sampling_ratio, "aligned": self.aligned}
        return options | {"offset_scale": 0.25, "levels": levels if self.levels else None}

    def function(self, implementation=None):
        def pool(boxes, offset=None, implementation=implementation, **maps):
            options = {"spatial_scale": self.scales, "implementation": implementation}
            x = [maps[name] for name in sorted(maps)]
            return jd.roi_align(
                x, boxes, self.output_size, offset=offset, **options, **self.options
            )

        return pool

    def oracle(self):
        return functools.partial(reference.roi_align, scales=self.scales, **self.options)

    def arrays(self):
        """Boxes of all sizes, many of them partly outside."""
        random, image = np.random.default_rng(1), np.array(self.sizes[0][::-1]) / self.finest
        centres = image * (0.5 + self.spread * random.uniform(-0.6, 0.6, (2, self.boxes, 2)))
        sides = image * self.spread * 2 ** random.uniform(-3, 0.5, (2, self.boxes, 1))
        sides = sides * random.uniform(0.7, 1.3, sides.shape)
        arrays = {
            "boxes": np.concatenate([centres - sides / 2, centres + sides / 2], -1).astype(f32)
        }
        if self.offset:
            arrays["offset"] = normal(2, (2, self.boxes, *self.output_size, 2))
        for level, size in enumerate(self.sizes):
            arrays[f"x{level}"] = normal(level, (2, *size, self.channels), self.dtype)
        return arrays


PYRAMID = (13, 18), (7, 9), (4, 5)
SMALL = [
    pytest.param(Pool(PYRAMID, 1 / 32, channels=16, dtype=bf16, sampling_ratio=2), id="pyramid"),
    pytest.param(Pool(((9, 14),), 0.5, channels=3, offset=True), id="deformable"),
    thorough(Pool(PYRAMID, 1 / 4, (7, 6), 3, 40, f16, 1, offset=True, levels=True)),
    thorough(Pool(((9, 14),), 0.5, channels=184, dtype=bf16, sampling_ratio=3)),  # ragged tiles
    thorough(Pool(((11, 6),), 0.3, (1, 2), 37, 132, aligned=False)),
]
FPN = (100, 168), (50, 84), (25, 42), (13, 21)
LARGE = {
    "box-head": Pool(FPN, 1 / 8, (7, 7), 300, 256, bf16, 2),
    "deformable": Pool(FPN, 1 / 8, (7, 7), 101, 200, f16, offset=True),
    "c4-head": Pool(FPN[2:3], 1 / 16, (14, 14), 70, 520, aligned=False),
    "one-spot": Pool(FPN[2:], 1 / 16, (7, 7), 1000, 64, bf16, 2, spread=0.05),
    "masks": Pool(FPN[:1], 1, (28, 28), 33, 1, f16),
}
RAMP = np.arange(16, dtype=f32).reshape(4, 4, 1)


@pytest.mark.parametrize("case", SMALL)
def test_against_a_loop(case, implementation):
    check(
        case.function(implementation), case.oracle(), case.arrays(), route=on(implementation, ROI)
    )


@pytest.mark.parametrize("form", [AsIfLarge(7, on_cpu=False), thorough(AsIfLarge(1000, False))])
def test_an_accelerator_s_steps(form):
    """Steps that cut bins apart, and steps longer than a level."""
    case = Pool(PYRAMID[:2], 1 / 16, offset=True, levels=True)
    check(case.function(form), case.oracle(), case.arrays())


@pytest.mark.thorough
@hypothesis.given(data=st.data())
def test_any_geometry(data, implementation):
    size = st.tuples(st.integers(1, 12), st.integers(1, 12))
    geometries = st.builds(
        Pool,
        st.lists(size, min_size=1, max_size=3).map(lambda s: tuple(sorted(s, key=math.prod)[::-1])),
        st.sampled_from([1.0, 1 / 16, 1 / 32]),
        st.tuples(st.integers(1, 7), st.integers(1, 6)),
        st.integers(1, 6),
        st.integers(1, 20),
        st.sampled_from([f32, bf16, f16]),
        st.sampled_from([None, 1, 2, 3]),
        *[st.booleans()] * 3,
    )
    case = data.draw(geometries)
    check(case.function(implementation), case.oracle(), case.arrays())


@needs_gpu
@cases(LARGE)
def test_at_full_size_and_on_every_run(case, kernels):
    check_large(case.function(), case.arrays(), kernels, ROI)


@pytest.mark.parametrize("fields", [{"part_cost": 1, "slots": 99}, thorough({"part_cost": 1})])
def test_boxes_on_one_spot_are_shared_out(fields, kernels):
    case = Pool(PYRAMID[:2], 1 / 16, (2, 2), 70, sampling_ratio=1, spread=0.1, levels=True)
    arrays, function = case.arrays(), case.function()
    config = dataclasses.replace(selected(function, arrays).map_gradient, **fields)
    check(case.function(changed(function, arrays, map_gradient=config)), case.oracle(), arrays)


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({}, {(1, 1, 1.5, 1.5): [3.75], (3, 3, 1, 1): [0], (2, 2, 2, 2): [0], (9, 9, 12, 12): [0]}),
        thorough({"aligned": False}, {(1, 1, 1.5, 1.5): [7.5], (0, 0, 0, 0): [2.5]}),
        thorough({"output_size": (1, 2)}, {(-4, 0, 4, 4): [1.5, 7.5]}),
        thorough({"sampling_ratio": 2}, {(3, 3, 1, 1): [7.5], (2, 2, 2, 2): [7.5]}),
    ],
)
def test_worked_values(options, values, implementation):
    options = {"output_size": 1, "implementation": implementation} | options
    y = jd.roi_align(RAMP, np.array(list(values), f32), **options)
    assert y.reshape(len(values), -1).tolist() == list(values.values())


@pytest.mark.parametrize("sampling_ratio", [None, thorough(1), thorough(2)])
def test_whole_numbers_round_as_they_would_on_paper(sampling_ratio, implementation):
    """Sides of a whole number of pixels a bin, and samples just on the map's edges."""
    sides = 7 * np.arange(1, 16)
    boxes = np.stack([-1 + 0 * sides, 11 - sides, sides - 1, 11 + 0 * sides], -1)[None].astype(f32)
    case = Pool(((10, 50),), output_size=(7, 7), sampling_ratio=sampling_ratio)
    arrays = {"x0": normal(0, (1, 10, 50, 1)), "boxes": boxes}
    y = case.function(implementation)(**arrays)
    assert_allclose(y, case.oracle()(wide(arrays), np.zeros(y.shape))[0], atol=1e-5)


@pytest.mark.parametrize("sampling_ratio", [None, thorough(2)])
def test_wild_boxes_touch_no_other(sampling_ratio, implementation):
    inf, nan = np.inf, np.nan
    far = [(-1e20, -1e20, 3e20, 3e20), (-inf, -inf, inf, inf), (inf,) * 4, (3e9, 0, 4e9, 2)]
    far += [(-3e38, -3e38, 3e38, 3e38), (-1e7, -1e7, 1e7, 1e7)]
    boxes = np.array([(0.3, 1, 3, 3.4), (0, nan, 2, 2), *far], f32)
    options = {"sampling_ratio": sampling_ratio, "implementation": implementation}
    both = with_gradients(functools.partial(jd.roi_align, output_size=2, **options))
    cotangent = normal(0, (len(boxes), 2, 2, 1))
    cotangent[1] = nan
    y, gradients = both({"x": RAMP, "boxes": boxes}, cotangent)
    first = {"x0": RAMP[None], "boxes": boxes[None, :1]}
    want, wanted = Pool(((4, 4),), sampling_ratio=sampling_ratio).oracle()(
        first, cotangent[None, :1]
    )
    assert_allclose(y[0], want[0, 0], 1e-6)
    assert np.isnan(y[1]).all()
    assert_allclose(y[2:], 0, atol=1e-9)
    assert_allclose(gradients["x"], wanted["x0"][0], atol=1e-6)
    assert_allclose(gradients["boxes"][0], wanted["boxes"][0, 0], atol=1e-5)
    assert_allclose(gradients["boxes"][1:], 0, atol=1e-9)


@pytest.mark.thorough
def test_a_box_far_larger_than_the_map_is_exact(implementation):
    boxes = np.array([[[-300, -2, 500, 900], [1, -4000, 3, 7]]], f32)
    case = Pool(((4, 4),), output_size=(1, 2))
    arrays = {"x0": RAMP[None], "boxes": boxes}
    y = case.function(implementation)(**arrays)
    assert_allclose(y, case.oracle()(wide(arrays), np.zeros(y.shape))[0], 1e-5)


@pytest.mark.thorough
def test_a_wild_offset_touches_its_own_bin_alone(implementation):
    offset = np.zeros((1, 2, 3, 2), f32)
    offset[0, 0, :, 0] = np.nan, np.inf, -1e20
    function = functools.partial(jd.roi_align, output_size=(2, 3), implementation=implementation)
    arrays = {"x": RAMP, "boxes": np.array([[0, 0, 3, 4]], f32), "offset": offset}
    y, gradients = with_gradients(function)(arrays, np.ones((1, 2, 3, 1), f32))
    assert_array_equal(y[0, :, :, 0], [[np.nan, 0, 0], [10, 11, 12]])
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.thorough
def test_an_infinity_stays_with_the_bins_that_read_it(implementation):
    x, boxes = np.ones((2, 4, 8, 1), f32), np.array([[[0, 2.2, 2, 4], [5, 0, 7, 2]]] * 2, f32)
    x[1, 0, 0], cotangent = np.inf, np.ones((2, 2, 1, 1, 1), f32)
    cotangent[0, 1] = np.inf
    function = functools.partial(jd.roi_align, output_size=1, implementation=implementation)
    y, gradients = with_gradients(function)({"x": x, "boxes": boxes}, cotangent)
    assert_allclose(y, 1, 1e-6)
    assert np.isfinite(gradients["x"][:, :, :5]).all() and np.isfinite(gradients["x"][:, 3]).all()


def constant_maps(scales):
    return [np.full((2, 2, 1), level, f32) for level in range(len(scales))]


@pytest.mark.parametrize(
    ("scales", "levels"),
    [
        ((1 / 4, 1 / 8, 1 / 16, 1 / 32), [0, 0, 1, 1, 2, 3, 3]),
        ((1 / 32, 1 / 8), [1, 1, 1, 1, 1, 0, 0]),
        ((0.124, 0.0624), [0, 0, 0, 0, 1, 1, 1]),
    ],
)
def test_a_box_reads_the_level_of_its_size(scales, levels):
    sides = np.array([0, 111.9, 112, 223.9, 224, 448, 1e30], f32)[:, None]
    boxes = sides * np.array([-0.5, -0.5, 0.5, 0.5], f32)
    y = jd.roi_align(constant_maps(scales), boxes, 1, spatial_scale=scales, sampling_ratio=1)
    assert y.ravel().tolist() == levels


def test_a_level_out_of_range_is_nan_if_it_is_traced(implementation):
    options = {"spatial_scale": (1, 1), "implementation": implementation}
    boxes = np.tile(np.array([0, 0, 2, 2], f32), (5, 1))
    pool = jax.jit(
        lambda levels: jd.roi_align(constant_maps("ab"), boxes, 1, levels=levels, **options)
    )
    assert_array_equal(pool(np.array([1, 2, -1, 2**31 - 1, 0])).ravel(), [1, *[np.nan] * 3, 0])


def test_no_boxes(implementation):
    function = functools.partial(jd.roi_align, output_size=3, implementation=implementation)
    arrays = {"x": normal(0, (2, 4, 5, 6)), "boxes": np.zeros((2, 0, 4), f32)}
    y, gradients = with_gradients(function)(arrays, np.zeros((2, 0, 3, 3, 6), f32))
    assert y.shape == (2, 0, 3, 3, 6) and not gradients["x"].any()


@pytest.mark.thorough
def test_many_bins_on_one_pixel_are_summed_in_float32(implementation):
    boxes = np.tile(np.array([1, 1, 2, 2], f32), (900, 1))
    pool = functools.partial(
        jd.roi_align, boxes=boxes, output_size=1, implementation=implementation
    )
    gradient = jax.grad(lambda x: pool(x).astype(f32).sum())(jnp.ones((3, 3, 2), bf16))
    assert gradient[..., 0].tolist() == [[0, 0, 0], [0, 900, 0], [0, 0, 0]]


@pytest.mark.thorough
def test_a_pyramid_is_linear_in_its_maps_together(implementation):
    case = Pool(PYRAMID, 1 / 32, levels=True)
    maps = case.arrays()
    boxes, function = maps.pop("boxes"), case.function(implementation)
    y, pullback = jax.vjp(lambda maps: function(boxes, **maps), maps)
    assert_close(jax.linear_transpose(lambda m: function(boxes, **m), maps)(y), pullback(y), 1e-6)

    def of_one(x1):
        return function(boxes, **maps | {"x1": x1})

    tangent = jax.jvp(of_one, (maps["x1"],), (maps["x1"],))[1]
    assert_close(tangent, y - of_one(0 * maps["x1"]), 1e-6)
    assert_close(jax.vjp(of_one, maps["x1"])[1](y)[0], pullback(y)[0]["x1"], 1e-6)


def test_the_maps_are_not_joined_and_only_wanted_gradients_run():
    case = Pool(PYRAMID[:2], 1 / 32, channels=11)
    arrays, function = case.arrays(), case.function("pallas")
    to_map = jax.grad(lambda x1: function(**arrays | {"x1": x1}).sum())
    assert set(kernels_in(to_map, arrays["x1"])) == TO_MAPS
    text = lowered_for_cuda(lambda a: case.function("xla")(**a), arrays)
    assert not [line for line in text.splitlines() if "concatenate" in line and "x11x" in line]


@pytest.mark.thorough
def test_the_maps_decide_whether_it_is_in_float64():
    case = Pool(PYRAMID[:2], 1 / 16, offset=True)
    narrow, function = case.arrays(), case.function("xla")
    with jax.enable_x64(True):
        arrays = wide(narrow)
        y, _ = check(function, case.oracle(), arrays)()
        assert_close(function(**arrays | {n: narrow[n] for n in ("boxes", "offset")}), y, 1e-12)
        on_kernels = functools.partial(case.function("pallas"), **narrow)
        assert kernels_in(lambda boxes: on_kernels(boxes=boxes), arrays["boxes"]) == ["pool_bins"]


@pytest.mark.thorough
def test_strict_dtype_promotion(implementation):
    case = Pool(PYRAMID[:2], 1 / 16, channels=7, dtype=bf16, offset=True, levels=True)
    with jax.numpy_dtype_promotion("strict"):
        check(case.function(implementation), case.oracle(), case.arrays())


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [None, 3])
def test_against_torchvision(aligned, sampling_ratio):
    ops = pytest.importorskip("torchvision.ops")
    case = Pool(((9, 14),), 0.3, boxes=20, sampling_ratio=sampling_ratio, aligned=aligned)
    arrays = case.arrays()
    boxes = arrays.pop("boxes")

    def theirs(x0):
        options = case.output_size, 0.3, sampling_ratio or -1, aligned
        y = ops.roi_align(x0.movedim(-1, 1), list(x0.new_tensor(boxes)), *options)
        return y.movedim(1, -1).unflatten(0, boxes.shape[:2])

    check(functools.partial(case.function(), boxes), torch_oracle(theirs), arrays)


def test_against_torchvisions_pyramid(implementation):
    ops = pytest.importorskip("torchvision.ops")
    case = Pool(((64, 80), (32, 40), (16, 20)), 1 / 8, boxes=30, sampling_ratio=2, aligned=False)
    arrays = case.arrays()
    boxes = arrays.pop("boxes")
    assert {reference.roi_level(box, case.scales) for box in boxes[0]} == {0, 1, 2}

    def theirs(**maps):
        pool = ops.MultiScaleRoIAlign(list(maps), case.output_size, 2)
        maps = {name: x.movedim(-1, 1) for name, x in maps.items()}
        y = pool(maps, list(maps["x0"].new_tensor(boxes)), [(512, 640)] * 2)
        return y.movedim(1, -1).unflatten(0, boxes.shape[:2])

    check(functools.partial(case.function(implementation), boxes), torch_oracle(theirs), arrays)


@pytest.mark.filterwarnings("ignore")
def test_onnx_s_node_tests(implementation):
    """All that average. One more takes the maximum."""
    onnx = pytest.importorskip("onnx")
    from onnx.backend.test.case import node

    importlib.import_module(f"{node.__name__}.roialign")  # which builds its cases
    names = "test_roialign_aligned_false", "test_roialign_aligned_true"
    found = {case.name: case for case in node._NodeTestCases}
    for case in map(found.__getitem__, names):
        (((x, boxes, _), (want,)),), (op,) = case.data_sets, case.model.graph.node
        given = {a.name: onnx.helper.get_attribute_value(a) for a in op.attribute}
        got = jd.roi_align(
            np.moveaxis(x[0], 0, -1),
            boxes,
            (given["output_height"], given["output_width"]),
            spatial_scale=given["spatial_scale"],
            sampling_ratio=given["sampling_ratio"],
            aligned=given["coordinate_transformation_mode"] == b"half_pixel",
            implementation=implementation,
        )
        assert_allclose(np.moveaxis(got, -1, 1), want, 1e-3, 1e-4, err_msg=case.name)


def test_scales_that_run_against_the_maps_are_refused():
    maps, boxes = [np.ones((8, 8, 1), f32), np.ones((4, 4, 1), f32)], np.float32([[0, 0, 9, 9]])
    for order in 1, -1:
        assert jd.roi_align(maps[::order], boxes, 1, spatial_scale=(1 / 4, 1 / 8)[::order]) == 1
        with pytest.raises(ValueError, match="Is one in reverse order"):
            jd.roi_align(maps[::order], boxes, 1, spatial_scale=(1 / 8, 1 / 4)[::order])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32"])
def test_a_mask_is_cropped_in_float32(dtype, implementation):
    mask, boxes = np.array([[1, 0], [1, 1]], dtype)[..., None], np.float32([[0, 0, 2, 2]])
    y = jd.roi_align(mask, boxes, 1, implementation=implementation)
    np.testing.assert_array_equal(y, np.float32([[[[0.75]]]]), strict=True)


@pytest.mark.skipif(ON_GPU, reason="whose steps are larger than this job")
def test_on_xla_a_batch_pays_for_its_own_samples_and_not_for_its_worst_image(monkeypatch, retrace):
    def counted(ends, numbers, unroll):
        jax.debug.callback(lambda numbers: taken.append(numbers.size), numbers)
        return span_of(ends, numbers, unroll)

    monkeypatch.setattr("jaxdeform._ops.roi_align.reference.span_of", counted)
    taken, x, boxes = [], normal(0, (8, 32, 32, 1)), np.tile(np.float32([0, 0, 1, 1]), (8, 1, 1))
    boxes[3, 0, 2:] = 32
    y = jd.roi_align(x, boxes, 1, implementation="xla")
    np.testing.assert_allclose(
        y.ravel(), np.where(np.arange(8) == 3, x[3].mean(), x[:, 0, 0, 0]), atol=1e-6
    )
    jax.effects_barrier()
    assert 1024 + 7 <= sum(taken) < 2 * 1024
