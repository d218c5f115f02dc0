"""The `DeformRoIPool` layer, its sampling points, and the shapes of mmcv's checkpoints."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.scipy.special import expit

import jaxdeform as jd
from jaxdeform.linen import DeformRoIPool
from tests.convert.test_convert import load, module
from tests.layers.test_linen import KEY, from_numpy, randomised
from tests.layers.test_points import run, weighted_sums
from tests.support import reference
from tests.support.harness import assert_close, bf16, f32, kernels_in, normal, thorough, wide

SCALES = 1 / 8, 1 / 16
MAPS = [normal(0, (1, 9, 11, 2)), normal(1, (1, 5, 6, 2))]
BOXES = np.float32([[[21, 19, 62, 50], [30, 26, 47, 45], [-90, -70, 170, 160]]])


def stack(params, x):
    for name in sorted(params):
        x = (x if name == "fc1" else np.maximum(x, 0)) @ params[name]["kernel"]
        x += params[name]["bias"]
    return x


def by_a_loop(layer, params, levels):
    arrays = wide({"x0": MAPS[0], "x1": MAPS[1], "boxes": BOXES})
    options = {"sampling_ratio": layer.sampling_ratio, "offset_scale": layer.offset_scale}
    options |= {"scales": SCALES, "aligned": True, "levels": levels}
    unused = np.zeros((1, 3, *layer.output_size, 2))
    features = reference.roi_align(arrays, unused, **options)[0].reshape(1, 3, -1)
    offset = stack(params["offset_fc"], features).reshape(unused.shape)
    y = reference.roi_align(arrays | {"offset": offset}, unused, **options)[0]
    if layer.modulated:
        y /= 1 + np.exp(-stack(params["mask_fc"], features).reshape(*y.shape[:-1], 1))
    return y


@pytest.mark.parametrize(
    ("fields", "levels"),
    [
        ({"offset_scale": 0.3}, None),
        thorough({"modulated": False, "sampling_ratio": 2}, np.array([[1, 0, 0]])),
    ],
)
def test_against_a_loop(fields, levels):
    layer = DeformRoIPool((2, 3), SCALES, hidden_features=5, **fields)
    variables = randomised(layer, MAPS, BOXES)
    y = jax.jit(layer.apply)(variables, MAPS, BOXES, levels)
    assert_close(y, by_a_loop(layer, wide(variables["params"]), levels), 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("modulated", "factor"), [(False, 1), (True, 0.5)])
def test_a_fresh_layer_is_roi_align(modulated, factor):
    layer = DeformRoIPool(2, SCALES, None, 3, modulated, kernel_init=from_numpy)
    y, _ = jax.jit(layer.init_with_output)(KEY, MAPS, BOXES)
    assert_close(y, factor * jd.roi_align(MAPS, BOXES, 2, spatial_scale=SCALES), 1e-6)


@pytest.mark.thorough
def test_it_learns_where_to_look():
    x = np.arange(32, dtype=f32)[None, :, None] * np.ones((32, 1, 1), f32) / 32
    box, target = np.float32([[8, 8, 18, 18]]), np.float32([[11, 8, 21, 18]])
    want = jd.roi_align(x, target, 2)
    layer = jd.nnx.DeformRoIPool(1, 2, 1, 2, 8, False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: ((layer(x, box) - want) ** 2).sum())(layer))

    for _ in range(200):
        step(layer, optimizer)
    (points,) = jd.points.collect(nnx.capture(layer, nnx.Intermediate)(x, box)[1]).values()
    np.testing.assert_allclose((points.positions - points.anchors)[..., 1], 3, atol=0.02)


@pytest.mark.parametrize(
    ("x", "fields", "y"),
    [(f32, {"dtype": bf16, "param_dtype": bf16}, bf16), (bf16, {}, bf16), (f32, {}, f32)],
)
def test_boxes_and_offsets_stay_in_float32(x, fields, y, monkeypatch):
    calls = []

    def spy(maps, boxes, *args, offset=None, **options):
        calls.append([a.dtype for a in (maps[0], boxes, offset) if a is not None])
        return jd.roi_align(maps, boxes, *args, offset=offset, **options)

    def forward(x):
        linen = DeformRoIPool(2, hidden_features=3, **fields)
        twin = jd.nnx.DeformRoIPool(2, 2, hidden_features=3, **fields, rngs=nnx.Rngs(0))
        predicted = twin.offset_fc(x.reshape(-1)[:8])
        return linen.init_with_output(KEY, x, BOXES)[0], twin(x, BOXES), predicted

    monkeypatch.setattr("jaxdeform._layers.deform_roi_pool.roi_align", spy)
    assert [a.dtype for a in jax.eval_shape(forward, MAPS[0].astype(x))] == [y, y, f32]
    assert calls == [[y, f32], [y, f32, f32]] * 2


@pytest.mark.thorough
def test_implementation_reaches_the_op():
    def kernels(implementation):
        layer = DeformRoIPool(2, hidden_features=3, implementation=implementation)
        return kernels_in(layer.apply, randomised(layer, MAPS[0], BOXES), MAPS[0], BOXES)

    assert kernels("pallas") and not kernels("xla")


def test_no_boxes():
    layer, boxes = DeformRoIPool((2, 3), SCALES, hidden_features=3), BOXES[:, :0]
    y, found = run(layer, randomised(layer, MAPS, BOXES), MAPS, boxes)
    assert y.shape == (1, 0, 2, 3, 2) and found[""].positions.shape == (1, 0, 6, 1, 2)


def test_the_layer_reads_its_points():
    layer, x = DeformRoIPool((2, 3), SCALES[0], 2, 5), MAPS[0][0]
    y, found = run(layer, randomised(layer, x, BOXES[0, :2]), x, BOXES[0, :2])
    points = found[""]
    assert points.outputs == (2,) and points.sizes == ((9, 11),) * 4
    want = weighted_sums(x[..., 0], points.positions, points.weights)
    assert_close(y[..., 0].reshape(2, 6), want, 1e-5)
    assert abs(points.positions - points.anchors).max() > 0.1


@pytest.mark.thorough
def test_adaptive_points_are_the_bins_centres_on_the_finest_map():
    layer = DeformRoIPool((1, 2), SCALES[::-1], hidden_features=3)
    boxes = np.float32([[[0, 0, 320, 240], [8, 16, 40, 32], [np.nan, 0, 8, 8]]])
    variables = jax.tree.map(np.zeros_like, randomised(layer, MAPS[::-1], boxes))
    variables["params"]["offset_fc"]["fc3"]["bias"][:] = 1, 0, 0, -2
    variables["params"]["mask_fc"]["fc2"]["bias"][:] = 0, 1
    y, found = run(layer, variables, MAPS[::-1], boxes)
    points = found[""]
    assert points.sizes == ((9, 11),)
    centres = np.array([[[14.5, 9.5], [14.5, 29.5]], [[2.5, 1.5], [2.5, 3.5]]])
    moves = np.array([[[3, 0], [0, -8]], [[0.2, 0], [0, -0.8]]])
    assert_close(points.anchors[0, :2, :, 0], centres, 1e-6)
    assert_close(points.positions[0, :2, :, 0], centres + moves, 1e-6)
    assert_close(points.weights[0, 0, :, 0], expit(jnp.array([0.0, 1])), 1e-6)
    assert jnp.isnan(points.positions[0, 2]).all() and jnp.isnan(y[0, 2]).all()
    assert jnp.isfinite(y[0, :2]).all()


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({}, (MAPS, BOXES), "spatial_scale must have a number for each of x's 2 maps"),
        ({"spatial_scale": ()}, (MAPS[0], BOXES), "spatial_scale must have a number"),
        ({}, (MAPS[0], np.ones((3, 5))), r"convert\.roi_align"),
        ({}, (MAPS[0], BOXES, [[0, 1, 0]]), "levels must be from 0 to 0"),
        ({}, ([], BOXES), "x must be one or more maps"),
        ({"sampling_ratio": 0}, (MAPS[0], BOXES), "None for adaptive"),
        ({"hidden_features": 0}, (MAPS[0], BOXES), "hidden_features must be a positive int"),
    ],
)
def test_errors(fields, arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: DeformRoIPool(2, **fields).init(KEY, *arguments))


def checkpoint(bins, modulated=True):
    """Of 3 channels, and 5 hidden features."""
    shapes = module("offset_fc.0", 5, 3 * bins) | module("offset_fc.2", 5, 5)
    mask = module("mask_fc.0", 5, 3 * bins) | module("mask_fc.2", bins, 5)
    return shapes | module("offset_fc.4", 2 * bins, 5) | (mask if modulated else {})


@pytest.mark.parametrize("modulated", [False, True])
def test_a_checkpoints_shapes_give_the_fields(modulated):
    layer, _ = load("mmcv", checkpoint(4, modulated), spatial_scale=0.25)
    assert layer == DeformRoIPool((2, 2), 0.25, None, 5, modulated)


def test_a_checkpoints_faults_are_named():
    whole = checkpoint(4)
    for key, shape in whole.items():
        with pytest.raises(ValueError, match=re.escape(f"'net.0.{key}' is missing")):
            load("mmcv", {other: whole[other] for other in whole if other != key})
        wrong = (*shape[:-1], shape[-1] + 1)
        with pytest.raises(ValueError, match=re.escape(f"'net.0.{key}' has shape {wrong}")):
            load("mmcv", whole | {key: wrong})
    with pytest.raises(ValueError, match="not square, pass output_size"):
        load("mmcv", checkpoint(6))
    with pytest.raises(ValueError, match=r"an output of \(3, 3\) needs 18 rows"):
        load("mmcv", whole, output_size=3)
    with pytest.raises(ValueError, match=r"no place for 'net\.0\.mask_fc"):
        load("mmcv", whole, modulated=False)
