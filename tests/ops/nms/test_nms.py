import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import export
from numpy.testing import assert_array_equal

import jaxdeform as jd
from tests.support.boxes import iou, random_boxes
from tests.support.harness import needs_gpu, normal, thorough
from tests.support.routes import changed


def kept(*args, **options):
    indices, valid = map(np.asarray, jd.nms(*args, **options))
    assert indices.dtype == np.int32 and not indices[~valid].any() and valid[: valid.sum()].all()
    return indices[valid].tolist()


def one_by_one(boxes, scores, threshold, classes):
    found = []
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        if all(classes[i] != classes[j] or iou(boxes[i], boxes[j]) <= threshold for j in found):
            found.append(i)
    return found


def spans(*pairs):
    return np.float32([[low, 0, high, 1] for low, high in pairs])


@given(
    count=st.sampled_from([1, 40, 255, 256, 257, 700]),
    threshold=st.sampled_from([0.0, 0.2, 0.5, 1.0]),
    kinds=st.integers(1, 3),
    most=st.sampled_from([None, 3, 300]),
)
def test_against_a_loop(count, threshold, kinds, most, implementation):
    boxes, scores = random_boxes(count, (count,)), normal(1, count).round(1)  # with ties
    classes = np.random.default_rng(2).integers(0, kinds, count)
    want = one_by_one(boxes, scores, threshold, classes)[:most]
    options = {"classes": classes, "max_outputs": most, "implementation": implementation}
    assert kept(boxes, scores, threshold, **options) == want


@pytest.mark.parametrize("most", [None, 40])
def test_a_batch_in_several_chunks(most, kernels):
    boxes, scores = random_boxes(0, (5, 150)), normal(1, (5, 150))
    scores[np.arange(150) >= np.array([150, 0, 32, 64, 149])[:, None]] = -np.inf
    function = functools.partial(jd.nms, iou_threshold=0.3, max_outputs=most)
    short = changed(function, {"boxes": boxes, "scores": scores}, chunk_words=2)
    for b, s, indices, valid in zip(
        boxes, scores, *jax.device_get(function(boxes, scores, implementation=short)), strict=True
    ):
        real = np.isfinite(s).sum()
        assert indices[valid].tolist() == one_by_one(b[:real], s, 0.3, [0] * real)[:most]


@needs_gpu
@pytest.mark.parametrize("shape", [(10, 2000), (3000, 700), (1, 100_000)], ids=str)
def test_large(shape, kernels):
    """On whole pixels, where every compiler finds the same areas."""
    boxes, scores = random_boxes(0, shape, 300).round(), normal(1, shape)
    both = (jd.nms(boxes, scores, 0.3141, implementation=i) for i in (kernels, "xla"))
    assert_array_equal(*both)


@pytest.mark.parametrize("count", [3000, thorough(100_000)])
def test_against_torchvision(count):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    boxes, scores = random_boxes(0, (count,), 300), np.random.default_rng(1).permutation(count)
    want = ops.nms(torch.tensor(boxes), torch.tensor(scores).float(), 0.25).tolist()
    assert 600 < len(want) < count and kept(torch.tensor(boxes), scores, 0.25) == want


def test_a_dropped_box_drops_nothing_along_a_chain(implementation):
    chain = spans(*((i, i + 4) for i in range(601)))
    assert kept(chain, -np.arange(601), 0.5, implementation=implementation) == list(
        range(0, 601, 2)
    )


def test_an_overlap_at_the_threshold_is_kept(implementation):
    assert kept(spans((0, 2), (0, 1)), [2.0, 1.0], 0.5, implementation=implementation) == [0, 1]


def test_classes_are_compared_and_not_added_to_the_boxes(implementation):
    boxes, classes = spans((0, 1e-3), (0, 1e-3), (0, 1e-3)), [2**31 - 1, 2**31 - 2, 2**31 - 1]
    assert kept(boxes, [3.0, 2.0, 1.0], 0.5, classes=classes, implementation=implementation) == [
        0,
        1,
    ]


def test_padding_is_not_kept_and_drops_nothing(implementation):
    boxes = spans((0, 1), (0, 1), (0, np.nan), (0, 1), (5, 6), (7, 8))
    scores = [np.nan, -np.inf, 9, 1, 0.5, np.inf]
    assert kept(boxes, scores, 0.5, implementation=implementation) == [5, 3, 4]
    assert kept(boxes, scores, 0.5, score_threshold=0.5) == [5, 3]
    assert kept(boxes, scores, 0.5, score_threshold=-np.inf) == [5, 3, 4]


@pytest.mark.parametrize(("count", "most"), [(0, None), (0, 0), (0, 2), (2, 0)])
def test_no_boxes_or_no_outputs(count, most, implementation):
    options = {"max_outputs": most, "classes": [7] * count, "implementation": implementation}
    indices, valid = jd.nms(np.ones((count, 4)), [1.0] * count, 0.5, **options)
    assert (indices.tolist(), valid.tolist()) == ([0] * (most or 0), [False] * (most or 0))


def test_thresholds_may_be_traced():
    def count(overlap, score):
        return jd.nms(spans((0, 2), (0, 1), (4, 5)), [3, 2, 1], overlap, score_threshold=score)[1]

    valid = jax.vmap(count)(np.float32([0.4, 0.6, 0.6]), np.float32([0, 0, 2.5]))
    assert valid.sum(1).tolist() == [2, 3, 1]


def test_memory_grows_as_the_boxes():
    shapes = jax.ShapeDtypeStruct((100_000, 4), "f4"), jax.ShapeDtypeStruct((100_000,), "f4")
    program = jax.jit(lambda *arrays: jd.nms(*arrays, 0.5)).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 200 * 100_000


def test_it_exports_for_any_number_of_boxes():
    (n,), boxes, scores = export.symbolic_shape("n"), random_boxes(0, (300,)), normal(1, 300)
    shapes = jax.ShapeDtypeStruct((n, 4), "f4"), jax.ShapeDtypeStruct((n,), "f4")
    indices, valid = export.export(jax.jit(lambda b, s: jd.nms(b, s, 0.3)))(*shapes).call(
        boxes, scores
    )
    assert indices[valid].tolist() == one_by_one(boxes, scores, 0.3, [0] * 300)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": np.ones((3, 80))}, ValueError, r"scores must have shape \(3,\)"),
        ({"classes": np.ones(3)}, TypeError, "classes must be an array of integers"),
        ({"classes": [1]}, ValueError, "classes must have shape"),
        ({"iou_threshold": 50}, ValueError, "from 0 to 1"),
        ({"score_threshold": "0.5"}, TypeError, "score_threshold must be a number"),
        ({"max_outputs": -1}, ValueError, "max_outputs must be an int from 0 on"),
        ({"score_threshold": np.nan}, ValueError, "score_threshold must be a number"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        jd.nms(**{"boxes": np.ones((3, 4)), "scores": np.ones(3), "iou_threshold": 0.5} | change)
