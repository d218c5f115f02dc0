"""The sampling points that layers sow are where they read, and are drawn there."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.scipy.ndimage import map_coordinates

import jaxdeform as jd
from tests.layers.test_linen import KEY, randomised
from tests.layers.test_linen_sampling import LEVELS
from tests.support.harness import assert_close, normal


def run(layer, variables, *args):
    y, state = jax.jit(lambda v: layer.apply(v, *args, mutable="intermediates"))(variables)
    return y, jd.points.collect(state)


@jax.jit
def weighted_sums(image, positions, weights):
    """Of one channel, by JAX's own interpolation."""
    return (map_coordinates(image, jnp.unstack(positions, axis=-1), order=1) * weights).sum(-1)


def test_a_convolution_reads_its_points():
    layer = jd.linen.DeformConv(2, (3, 2), 2, kernel_dilation=(1, 2), feature_group_count=2)
    layer, x = layer.copy(offset_groups=2, use_bias=False), normal(0, (5, 6, 2))
    variables = randomised(layer, x)
    variables["params"]["kernel"] = np.ones((3, 2, 1, 2), np.float32)
    y, found = run(layer, variables, x, None, normal(1, (24,)))
    points = found[""]
    want = jax.vmap(weighted_sums, (2, 2, 2), 2)(x, points.positions, points.weights)
    assert_close(y, want, 1e-5)
    assert points.anchors[1, 2, 0].tolist() == [[1, 4], [1, 6], [2, 4], [2, 6], [3, 4], [3, 6]]


def test_a_block_reads_its_points():
    fields = {"offset_scale": 1.5, "remove_center": True, "without_pointwise": True}
    layer, x = jd.linen.DCNv4(2, (3, 3, 3), group=2, **fields), normal(0, (3, 5, 4, 2))
    y, found = run(layer, randomised(layer, x), x)
    want = jax.vmap(weighted_sums, (3, 3, 3), 3)(x, found[""].positions, found[""].weights)
    assert_close(y, want, 1e-5)


@pytest.mark.parametrize("method", ["bilinear", "discrete"])
def test_attention_reads_its_points(method):
    bare = {"use_value_proj": False, "use_output_proj": False}
    layer = jd.linen.DeformAttention(1, 1, 2, (3, 2), method=method, **bare)
    value, reference = normal(0, (30, 1)), np.full((4, 1, 2), 0.25, np.float32)
    arguments = normal(1, (4, 5)), reference, value, np.array(LEVELS)
    shapes = jax.eval_shape(lambda: layer.init(KEY, *arguments))
    variables = jax.tree.map(lambda a: normal(a.size, a.shape), shapes)
    y, found = run(layer, variables, *arguments)
    positions, weights = found[""].positions, found[""].weights
    fine = weighted_sums(value[:24].reshape(4, 6), positions[:, :, :3], weights[..., :3])
    coarse = weighted_sums(value[24:].reshape(2, 3), positions[:, :, 3:], weights[..., 3:])
    assert_close(y, fine + coarse, 1e-5)
    assert found[""].sizes == (LEVELS[0],) * 3 + (LEVELS[1],) * 2
    if method == "bilinear":
        assert found[""].anchors[0, 0].tolist() == [[0.5, 1.0]] * 3 + [[0.0, 0.25]] * 2


def two_points():
    """One output on a 4x8 map: a point inside it, and one that is outside a 2x4 map."""
    positions = jnp.array([[[[3.0, 5.0], [0.0, 3.6]]]])
    sizes = (4, 8), (2, 4)
    return jd.points.SamplingPoints(positions, 0 * positions, jnp.ones((1, 1, 2)), (1,), sizes)


def test_the_share_outside():
    points = two_points()
    assert points.outside == 0.5
    assert dataclasses.replace(points, positions=points.anchors - 0.5).outside == 0
    assert dataclasses.replace(points, positions=points.anchors * jnp.nan).outside == 1


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "other", x)
        shared = jd.linen.DeformConv(4, (1, 1), name="shared")
        return nn.remat(jd.linen.DCNv3)(4, name="block")(shared(shared(x)))


class NNXModel(nnx.Module):
    def __init__(self, rngs):
        self.shared = jd.nnx.DeformConv(4, 4, (1, 1), rngs=rngs)
        self.stack = nnx.List([jd.nnx.DCNv4(4, 4, rngs=rngs)])

    def __call__(self, x):
        return self.stack[0](self.shared(self.shared(x)))


def test_a_linen_model_sows_only_when_asked():
    model, x = LinenModel(), jnp.ones((1, 3, 3, 4))
    variables = jax.eval_shape(model.init, KEY, x)
    assert list(variables) == ["params"]
    _, state = jax.eval_shape(lambda v: model.apply(v, x, mutable="intermediates"), variables)
    for tree in (state, state["intermediates"]):
        assert list(jd.points.collect(tree)) == ["block", "shared", "shared#1"]
    with pytest.raises(ValueError, match="holds no sampling points"):
        jd.points.collect(variables)


def test_an_nnx_model_sows_under_capture():
    def forward():
        return nnx.capture(NNXModel(nnx.Rngs(0)), nnx.Intermediate)(jnp.ones((1, 3, 3, 4)))[1]

    found = jd.points.collect(jax.eval_shape(forward))
    assert {name: points.positions.shape for name, points in found.items()} == {
        "shared": (1, 3, 3, 1, 1, 2),
        "shared#1": (1, 3, 3, 1, 1, 2),
        "stack/0": (1, 3, 3, 4, 9, 2),
    }


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def test_points_are_drawn_in_the_pictures_pixels(ax):
    batch = jax.tree.map(lambda a: jnp.stack([0 * a, a]), two_points())
    assert jd.points.plot(batch, np.zeros((8, 24, 3)), example=1, ax=ax) is ax
    (dots,) = ax.collections
    np.testing.assert_allclose(dots.get_offsets(), [[16, 6.5], [24.1, 1.5]], rtol=1e-6)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 0.5], [16, 6.5]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"picture": np.zeros((1, 8, 8, 3))}, "picture must be one image"),
        ({"points": {}}, "points must be one entry of collect's result"),
        ({"at": [1]}, r"at must list places in the output \(1,\)"),
        ({"at": [(0, 0)]}, "at must list places"),
        ({"example": 1}, "example must index"),
    ],
)
def test_plot_errors(ax, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.points.plot(**{"points": two_points(), "picture": np.zeros((8, 8)), **options}, ax=ax)
