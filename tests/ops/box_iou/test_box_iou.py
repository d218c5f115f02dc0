import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdeform as jd
from tests.support.boxes import iou, random_boxes
from tests.support.harness import check, torch_oracle

both_kinds = pytest.mark.parametrize("generalized", [False, True])
# A point, a line, an inverted box, a speck, and two ordinary ones that touch.
ODD = np.float32(
    [[0, 0, 0, 0], [1, 0, 1, 2], [3, 3, 1, 1], [0, 0, 1e-15, 1e-15], [0, 0, 2, 2], [2, 0, 4, 2]]
)


@both_kinds
def test_against_a_loop(generalized):
    a, b = (np.concatenate([random_boxes(seed, (9,), 30), ODD]) for seed in (0, 1))
    want = [[iou(p, q, generalized) for q in b] for p in a]
    assert_allclose(jd.box_iou(a, b, generalized=generalized), want, atol=1e-6)


@both_kinds
def test_values_and_gradients_against_torchvision(generalized):
    ops = pytest.importorskip("torchvision.ops")
    theirs = ops.generalized_box_iou if generalized else ops.box_iou
    arrays = {"a": random_boxes(0, (11,), 30), "b": random_boxes(1, (7,), 30)}
    ours = functools.partial(jd.box_iou, generalized=generalized)
    check(ours, torch_oracle(lambda a, b: theirs(a, b)), arrays)


@both_kinds
def test_empty_boxes_have_finite_gradients(generalized):
    gradients = jax.grad(lambda a, b: jd.box_iou(a, b, generalized=generalized).sum(), (0, 1))
    assert np.isfinite(gradients(ODD, ODD)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "uint16"])
def test_areas_are_float32_whatever_the_boxes(dtype):
    a, b = jnp.array([[0, 0, 1024, 768]], dtype), jnp.array([[512, 0, 2048, 768]], dtype)
    y = jd.box_iou(a, b)
    assert (y.dtype, y.item()) == (np.float32, 0.25)


def test_64_bit_integers_keep_their_low_bits():
    with jax.enable_x64(True):
        boxes = np.int64([[0, 0, 10, 10], [1, 1, 11, 11]]) + 10**8
        assert_allclose(jd.box_iou(boxes[:1], boxes[1:]), [[81 / 119]])


def test_a_nan_stays_with_its_box():
    a = np.float32([[0, 0, np.nan, 1], [0, 0, 1, 1]])
    assert np.isnan(jd.box_iou(a, a)).tolist() == [[True, True], [True, False]]


def test_batch_axes_broadcast():
    a, b = random_boxes(0, (2, 1, 5)), random_boxes(1, (3, 4))
    assert_allclose(jd.box_iou(a, b)[1, 2], jd.box_iou(a[1, 0], b[2]), atol=1e-6)
    assert jd.box_iou(a, b[:, :0]).shape == (2, 3, 5, 0)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((4,), (1, 4), r"as \(1, 4\)"),
        ((2, 4), (2, 5), "b must be"),
        ((2, 1, 4), (3, 1, 4), "batch"),
    ],
)
def test_a_wrong_shape_is_named(a, b, message):
    with pytest.raises(ValueError, match=message):
        jd.box_iou(np.zeros(a), np.zeros(b))
