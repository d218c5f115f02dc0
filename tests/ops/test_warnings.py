"""Calls that are legal, but are more likely mistakes."""

import warnings

import jax
import pytest
from flax import nnx

import jaxdeform as jd
from jaxdeform._runtime.op import Spec
from tests.support.harness import bf16, f16, f32


def warnings_of(function, *types):
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(lambda *arrays: function(*arrays), *types)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("width", "dtype", "step"),
    [(128, bf16, None), (512, bf16, 1), (1024, f16, None), (2048, f16, 0.5)],
)
def test_a_grid_too_coarse_for_the_image(width, dtype, step):
    found = warnings_of(jd.grid_sample, Spec((4, width, 1), f32), Spec((1, 1, 2), dtype))
    assert len(found) == bool(step)
    assert all(f"grid is {dtype}" in text and f"up to {step} pixels" in text for text in found)


@pytest.mark.parametrize(("width", "count"), [(64, 0), (167, 1)])
def test_locations_and_references_too_coarse_for_a_level(width, count):
    def op(value, locations):
        return jd.deform_attention(value, [(1, width)], locations, locations[..., 0])

    def layer(value, reference):
        attention = jd.nnx.DeformAttention(4, 4, 1, 1, rngs=nnx.Rngs(0))
        return attention(value[:1], reference, value, [(1, width)])

    found = warnings_of(op, Spec((width, 1, 4), f32), Spec((1, 1, 1, 1, 2), bf16))
    found += warnings_of(layer, Spec((width, 4), f32), Spec((1, 1, 2), bf16))
    assert [text.split(",")[0] for text in found] == [
        "locations is bfloat16",
        "reference is bfloat16",
    ] * count


@pytest.mark.parametrize(
    ("x", "out", "warns"),
    [
        ((3, 224, 224), (112, 112), True),
        ((64, 32, 48), (32, 48), True),
        ((1, 20, 30, 40), (20, 30, 40), True),
        ((224, 224, 3), (112, 112), False),
        ((32, 32, 32), (32, 32), False),
        ((1, 100, 64), (1, 50), False),
    ],
)
def test_an_image_that_looks_channels_first(x, out, warns):
    found = warnings_of(jd.grid_sample, Spec((2, *x), f32), Spec((2, *out, len(out)), f32))
    assert ["Is it channels-first?" in text for text in found] == [True] * warns


@pytest.mark.parametrize(
    ("x", "warns"),
    [
        *((x, True) for x in [(256, 50, 84), (256, 200, 336), (256, 64, 64), (3, 800, 1344)]),
        *((x, False) for x in [(50, 84, 256), (128, 128, 96), (256, 256, 21), (512, 1024, 19)]),
        *((x, False) for x in [(800, 1344, 1), (128, 192, 256), (64, 96, 80)]),
    ],
)
def test_a_map_that_looks_channels_first(x, warns):
    types = Spec((1, *x), f32), Spec((1, 5, 4), f32)
    found = warnings_of(lambda *arrays: jd.roi_align(*arrays, 7), *types)
    assert ["Is it channels-first?" in text for text in found] == [True] * warns


@pytest.mark.parametrize(
    ("dtype", "step"), [(bf16, 5.2), (f16, 0.66), (f32, None), ("int16", None)]
)
def test_boxes_too_coarse_for_the_image(dtype, step):
    types = Spec((200, 336, 8), f32), Spec((5, 4), dtype)
    found = warnings_of(lambda *arrays: jd.roi_align(*arrays, 7, spatial_scale=1 / 4), *types)
    assert [f"boxes is {dtype}" in t and f"up to {step} pixels" in t for t in found] == [
        True
    ] * bool(step)
