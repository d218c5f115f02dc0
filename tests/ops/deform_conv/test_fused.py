"""The fused kernels, on both kinds of tensor core, however small the shapes."""

import dataclasses

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_array_equal

from jaxdeform._ops.deform_conv.config import ChunkSize
from jaxdeform._runtime.device import H100
from jaxdeform._runtime.op import Kernels
from jaxdeform._sampling.gather import Gather
from tests.support.geometry import TF32, Conv
from tests.support.harness import (
    LIMITS,
    bf16,
    check,
    error,
    f16,
    f32,
    thorough,
    wide,
    with_gradients,
)
from tests.support.routes import (
    COLUMNS,
    FUSED,
    FUSED_FORWARD,
    image_kernels,
    kernel_names,
    selected,
)

CASES = {
    "narrow-groups": Conv((1, 9, 5, 72), (1, 3), 8, offset_groups=9, dtype=f16, mask=False),
    "float32": Conv((3, 7, 7, 40), (1, 2), 40, **TF32),
    "ragged": Conv((5, 7, 7, 72), (2, 1), 72, dtype=bf16),
    "wide": Conv((2, 11, 32), (1,), 200, offset_groups=2, dtype=bf16),
    "two-groups": Conv((2, 41, 128), (2,), 200, offset_groups=2, dtype=f16),
    "merged-groups": Conv((1, 5, 4, 128), (1, 3), 48, groups=8, offset_groups=2, dtype=bf16),
    "float32-merged-groups": Conv((2, 9, 4, 64), (3, 1), 56, groups=4, **TF32),
    "float32-narrow-groups": Conv((1, 9, 5, 36), (1, 3), 4, offset_groups=3, **TF32),
    "float32-96": Conv((1, 9, 15, 64), (1, 2), 96, offset_groups=2, mask=False, **TF32),
    "float32-128": Conv((1, 3, 5, 5, 28), (1, 2, 1), 124, border="mmcv", **TF32),
    "float32-wide": Conv((1, 70, 32), (2,), 200, **TF32),
}
QUICK = "narrow-groups", "float32", "ragged"


@pytest.fixture(params=["wgmma", "mma"])
def card(request, kernels, device):
    """A small one, on which a block gets several tiles of pixels."""
    if request.param == "wgmma" and device.capability != (9, 0):
        pytest.skip("wgmma needs Hopper")
    if not device.has_mma:
        pytest.skip("a T4 has no fused kernels")
    posing = request.param == "mma" and device.is_hopper
    return dataclasses.replace(device.posing_as("8.0") if posing else device, multiprocessors=4)


def fused_passes(case, card):
    """How many of a case's passes the fused kernels take, by the limits in the docs."""
    if case.features // case.groups > (256 if card.is_hopper else 128):
        return 0
    line = 32 if case.dtype == f32 else 64
    narrow_groups = case.offset_groups > 1 and case.x[-1] // case.offset_groups % line
    widest = 64 if card.shared_memory < 2**17 else 128 if case.dtype == f32 else 256
    too_wide = case.features > widest
    return 1 if narrow_groups or too_wide else 2


def fused(case, card, **more):
    """A case's function on the fused kernels, and their route."""
    types, function = case.types(), case.function(None)
    config = dataclasses.replace(selected(function, types, card, "fused"), **more)
    route = [COLUMNS, FUSED_FORWARD, FUSED][fused_passes(case, card)] | image_kernels(config)
    return case.function(Kernels(card, config=config)), route


def check_fused(case, card, **more):
    function, route = fused(case, card, **more)
    check(function, case.oracle(), case.arrays(), case.limit, route)


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in CASES])
def test_matches_the_loop(name, card):
    check_fused(CASES[name], card)


@pytest.mark.parametrize("multiprocessors", [1, thorough(3)])
def test_warpgroups_share_the_matrix_or_split_the_steps(multiprocessors, card):
    case, card = CASES["float32"], dataclasses.replace(card, multiprocessors=multiprocessors)
    forward = fused(case, card)[0].keywords["implementation"].config.forward
    assert forward.splits == (2 if card.is_hopper and multiprocessors == 3 else 1)
    check_fused(case, card)


@pytest.mark.thorough
@hypothesis.given(data=st.data(), dtype=st.sampled_from([f32, bf16, f16]))
def test_any_channels_match_the_loop(data, dtype, card):
    width = 16 // jax.numpy.dtype(dtype).itemsize
    depth, features = (width * data.draw(st.integers(5, most)) for most in (12, 16))
    groups, length = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 90))
    options = {"offset_groups": groups, "dtype": dtype, **(TF32 if dtype == f32 else {})}
    check_fused(Conv((2, length, groups * depth), (2,), features, **options), card)


@pytest.mark.thorough
def test_gradients_in_chunks_of_an_image_give_the_whole(card):
    case = Conv((1, 15, 12, 40), (1, 2), 8, dtype=bf16)
    check_fused(case, card, backward_chunk=ChunkSize(images=1, queries=50))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [bf16, f32])
def test_what_is_not_finite_stays_in_its_place(dtype, card):
    """Corners that are outside stand in at the first pixel, which no sample here really reads."""
    x, kernel = np.ones((5, 40), dtype), np.ones((1, 40, 8), dtype)
    x[0] = np.inf
    positions = np.array([4.5, 1e20, np.nan, -1.5, 1.5], f32)
    arrays = {"x": x, "offset": (positions - np.arange(5, dtype=f32))[:, None], "kernel": kernel}
    function, route = fused(Conv((1, 5, 40), (1,), 8, mask=False, dtype=dtype, **TF32), card)
    both = with_gradients(function).lower(arrays, np.ones((5, 8), dtype))
    assert set(kernel_names(both.as_text())) == route
    y, gradients = wide(both.compile()(arrays, np.ones((5, 8), dtype)))
    assert_array_equal(y[:, 0], [20, 0, np.nan, 0, 40])
    assert_array_equal(gradients["offset"][[0, 1, 3, 4], 0], [-320, 0, 0, 0])
    assert_array_equal(gradients["x"][:, 0], [0, 4, 4, 0, 4])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case",
    [
        CASES["merged-groups"],
        CASES["float32-merged-groups"],
        Conv((1, 40, 192), (2,), 48, groups=4, dtype=f16),  # three tiles, and split steps
    ],
    ids=["two-parts", "float32", "across-tiles"],
)
def test_what_is_not_finite_stays_in_its_weight_group(case, card):
    arrays = {name: np.array(array) for name, array in case.arrays().items()}
    both, oracle = with_gradients(fused(case, card)[0]), case.oracle()
    dy = np.random.default_rng(0).normal(size=(case.x[0], *case.out, case.features))
    dy = dy.astype(case.dtype)
    want_y, want = oracle(wide(arrays), wide(dy))
    inputs, outputs = case.x[-1] // case.groups, case.features // case.groups

    arrays["x"][0, ::2, ..., inputs] = np.inf  # in the second group, as is
    dy[0, 1::2, ..., outputs] = np.nan
    y, gradients = wide(both(arrays, dy))
    for got, clean, size in [
        (y, want_y, outputs),
        (gradients["x"], want["x"], inputs),
        (gradients["kernel"], want["kernel"], outputs),
    ]:
        spoiled = np.arange(got.shape[-1]) // size == 1
        assert not np.isfinite(got[..., spoiled]).all()
        assert error(got[..., ~spoiled], clean[..., ~spoiled]) < (case.limit or LIMITS[case.dtype])


@pytest.mark.thorough
def test_float32_is_rounded_and_not_cut(card):
    """Cutting both factors down to tf32 would make a sum of positive terms 7e-4 too small."""
    case = Conv((1, 9, 9, 64), (3, 3), 32, **TF32)
    arrays = jax.tree.map(np.abs, case.arrays())
    y = fused(case, card)[0](**arrays)
    want, _ = case.oracle()(wide(arrays), wide(y))
    assert error(y, want) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "limit"), [(bf16, 4e-3), (f16, 4e-4)])
def test_a_small_mask_on_large_features_keeps_its_accuracy(dtype, limit, card):
    case = Conv((1, 9, 9, 64), (3, 3), 32, dtype=dtype)
    arrays = case.arrays()
    arrays |= {"x": arrays["x"] * 1024, "mask": arrays["mask"].astype(f32) * 1e-6}
    y = fused(case, card)[0](**arrays)
    want, _ = case.oracle()(wide(arrays), wide(y))
    assert error(y, want) < limit


Preset = lax.DotAlgorithmPreset
ANY_DTYPE = "default", "bfloat16_3x", "tensorfloat32", lax.Precision.HIGH, Preset.DEFAULT


@pytest.mark.parametrize(
    ("dtype", "precision", "is_fused"),
    [
        *((f32, p, True) for p in (*ANY_DTYPE, "TF32_TF32_F32", ["default", "high"])),
        *(
            (f32, p, False)
            for p in ("highest", "float32", ("default", "highest"), "F32_F32_F32", None)
        ),
        *((bf16, p, True) for p in (*ANY_DTYPE, "highest", Preset.BF16_BF16_F32)),
        *((bf16, p, False) for p in ("F16_F16_F32", Preset.BF16_BF16_BF16)),
        (f16, "F16_F16_F32", True),
        (f16, "F16_F16_F16", False),
    ],
)
def test_the_fused_kernels_take_only_a_precision_that_they_give(dtype, precision, is_fused):
    """The tests' own default is "highest"."""
    case = Conv((8, 64, 64, 64), (3, 3), 64, dtype=dtype, precision=precision)
    chosen = selected(case.function(None), case.types(), H100)
    assert [not isinstance(p, Gather) for p in (chosen.forward, chosen.backward)] == [is_fused] * 2


@pytest.mark.parametrize("precision", [0, False, "", "fast", ("default",)])
def test_what_jax_takes_for_no_precision_is_refused(precision):
    case = Conv((1, 4, 2), (2,), precision=precision)
    with pytest.raises(ValueError, match=r"[Pp]recision"):
        jax.eval_shape(case.function(None), **case.types())
