"""The scatter, with each way of adding, against one in NumPy's float64."""

import dataclasses
import functools
import itertools
import math

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxdeform as jd
from jaxdeform._mosaic import target
from jaxdeform._runtime.device import A100, B200, H100, L4, T4
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.layouts import Columns
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._sampling.scatter.config import select
from jaxdeform._sampling.scatter.kernels import scatter
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.window import Window
from tests.support.harness import (
    LIMITS,
    ON_GPU,
    assert_close,
    bf16,
    check,
    f16,
    f32,
    needs_gpu,
    normal,
    thorough,
    wide,
    xla_oracle,
)
from tests.support.routes import COLUMNS, PARTS, SCATTER, card_under_test, kernel_names


@dataclasses.dataclass
class Scatter:
    """Each pixel has `taps` samples, which lie along the last axis before they are moved."""

    image: tuple
    taps: int = 9
    depth: int = 8
    dtype: str = f32
    images: int = 2
    groups: int = 2

    def __post_init__(self):
        rank = len(self.image)
        size, padding = (*[1] * (rank - 1), self.taps), [*[0] * (rank - 1), (0, self.taps - 1)]
        self.sampler = WindowSampler.over(Window.of(self.image, size, 1, padding, 1), "zeros")
        self.shape = self.images, math.prod(self.image), self.groups, self.taps
        self.x = Spec((*self.shape[:3], self.depth), self.dtype)
        self.layout = Columns(self.groups * self.depth)
        points = Points(Spec((*self.shape, rank), f32), Spec(self.shape, self.dtype))
        self.task = self.sampler, self.x, points, self.layout

    def starts(self):
        pixels = np.indices(self.image).reshape(len(self.image), -1).T[:, None, None]
        return pixels + np.outer(range(self.taps), np.eye(len(self.image))[-1])

    def arrays(self, spread="usual"):
        """The offsets, the weights and the cotangent."""
        shape, middle = (*self.shape, len(self.image)), np.array(self.image) // 2
        offsets = {
            "usual": lambda: normal(1, shape, scale=2),
            "uniform": lambda: np.random.default_rng(1).random(shape) * self.image - self.starts(),
            "a few cells": lambda: middle + normal(1, shape, scale=0.7) - self.starts(),
            "one cell": lambda: np.broadcast_to(middle + 0.25 - self.starts(), shape),
        }[spread]()
        cotangent = normal(3, (*self.shape[:2], self.taps, self.groups, self.depth), self.dtype)
        return offsets.astype(f32), normal(2, self.shape, self.dtype), cotangent

    def want(self, offsets, weights, cotangent):
        positions, result = self.starts() + wide(offsets), np.zeros(self.x.shape)
        image, _, group, _ = np.indices(self.shape)
        for corner in itertools.product((0, 1), repeat=len(self.image)):
            pixel = np.floor(positions) + corner
            inside = ((pixel >= 0) & (pixel < self.image)).all(-1)
            factor = (1 - abs(positions[inside] - pixel[inside])).prod(-1) * wide(weights)[inside]
            flat = np.ravel_multi_index(pixel[inside].astype(int).T, self.image)
            rows = wide(cotangent).swapaxes(2, 3)[inside] * factor[:, None]
            np.add.at(result, (image[inside], flat, group[inside]), rows)
        return result

    def compiled(self, route, edges=None, in_a_bin=None, **listing):
        """With what `select` gives, but for any tiles and fields of `Listing` that are named."""
        config = select(*self.task, dataclasses.replace(card_under_test(), forced=route))
        if route == "products" and not card_under_test().has_mma and self.dtype != f16:
            pytest.skip("this card has no such tensor cores")
        assert config.name == route
        tiles = Tiles(self.sampler, edges or config.tiles.edges, in_a_bin or config.tiles.in_a_bin)
        listing = dataclasses.replace(config.listing, tag_bits=tiles.tag_bits, **listing)
        config = dataclasses.replace(config, tiles=tiles, listing=listing)

        def gradient(offsets, weights, cotangent):
            return scatter(config, self.x, Points(offsets, weights), self.layout, cotangent)

        with target.building_for(None, card_under_test().capability):
            lowered = jax.jit(gradient).lower(*self.arrays())
        in_parts = self.shape[1] * self.taps > listing.part * listing.width
        assert set(kernel_names(lowered.as_text())) == SCATTER | (PARTS if in_parts else set())
        return lowered.compile()

    def check(self, gradient, spread="usual"):
        arrays = self.arrays(spread)
        first = gradient(*arrays)
        assert_close(first, self.want(*arrays), LIMITS[self.dtype])
        assert_array_equal(gradient(*arrays), first)


SPREADS = "usual", "uniform", "a few cells", "one cell"


@pytest.mark.parametrize(
    ("route", "dtype"), [("products", bf16), ("products", f32), ("shared-memory", f32)]
)
def test_hostile_offsets_and_cotangents(route, dtype, kernels):
    """Some bins have several parts, and some one."""
    case = Scatter((23, 19), dtype=dtype)
    gradient = case.compiled(route, edges=(4, 8), in_a_bin=(2, 1), part=32)
    for spread in SPREADS:
        case.check(gradient, spread)

    # A region, and a channel, a million times as dim as the rest are each right on their own.
    offsets, weights, cotangent = case.arrays()
    cotangent[:, 8 * 19 :] *= 1e-6
    cotangent[..., 0] *= 1e-6
    got, want = gradient(offsets, weights, cotangent), case.want(offsets, weights, cotangent)
    for dim in np.s_[:, -3 * 19 :], np.s_[..., 0]:
        assert_close(got[dim], want[dim], LIMITS[case.dtype])

    # What is not finite reaches its own corners, in its own channel.
    offsets[0, :4, 0, 0, 0] = np.nan, np.inf, -1e20, 3e9
    cotangent[0, :4, 0, 0], cotangent[1, 200, :3, 1, 2:4] = np.nan, [np.inf, np.nan]
    with np.errstate(invalid="ignore"):
        got, want = (
            wide(gradient(offsets, weights, cotangent)),
            case.want(offsets, weights, cotangent),
        )
    assert 8 <= (~np.isfinite(want)).sum() <= 24
    assert_array_equal(*(np.where(np.isfinite(a), 0, a) for a in (got, want)))
    assert_close(*(np.where(np.isfinite(a), a, 0) for a in (got, want)), LIMITS[case.dtype])


@pytest.mark.parametrize(
    ("dtype", "extremes"), [(f16, (1e-6, 6e4)), thorough(f32, (1e-20, 3.4e38))]
)
def test_products_take_a_weight_of_any_size(dtype, extremes, kernels):
    """Each image has one extreme, and the last an infinite weight."""
    case = Scatter((6, 7), 2, dtype=dtype, images=3, groups=1)
    offsets, weights, cotangent = case.arrays()
    for image, (weight, scale) in enumerate(zip(extremes, (1e3, 1e-3), strict=True)):
        weights[image] = weight * np.linspace(0.5, 1, 2 * 42).reshape(42, 1, 2)
        cotangent[image] *= scale
    offsets[2, 16], weights[2, 16, 0, 0] = 0.25, np.inf
    got = wide(case.compiled("products")(offsets, weights, cotangent))
    want = case.want(offsets, weights, cotangent)
    for image in range(2):
        assert_close(got[image], want[image], LIMITS[dtype])
    assert np.isinf(want).sum() == 4 * 8
    assert_array_equal(*(np.where(np.isfinite(a), 0, a) for a in (got, want)))


@needs_gpu
def test_a_long_list_keeps_float32s_accuracy_on_tensor_cores(kernels):
    """One warp adds 50,000 positive terms to each of four pixels."""
    case = Scatter((25, 40), 50, images=1, groups=1)
    offsets, weights, cotangent = case.arrays("one cell")
    arrays = offsets, abs(weights), abs(cotangent)
    assert_close(case.compiled("products", part=2**13)(*arrays), case.want(*arrays), LIMITS[f32])


def test_many_samples_on_a_small_image_are_shared_among_warps():
    case = Scatter((4, 4), taps=2**16, images=1, groups=1)
    assert select(*case.task, L4).listing.most_parts >= 4 * L4.multiprocessors


@hypothesis.settings(max_examples=16 if ON_GPU else 4)
@hypothesis.given(
    image=st.sampled_from([(17, 14), (700,), (9, 12, 11), (1, 70), (41, 2), (5, 6), (2, 3, 40)]),
    taps=st.sampled_from([4, 1, 11, 25]),
    depth=st.integers(1, 40),
    dtype=st.sampled_from([bf16, f32, f16]),
    spread=st.sampled_from(SPREADS),
)
def test_any_geometry(image, taps, depth, dtype, spread, kernels):
    taps = taps if ON_GPU else min(taps, 1 + 600 // math.prod(image))
    case = Scatter(image, taps, depth, dtype, groups=1)
    case.check(case.compiled(select(*case.task, card_under_test()).name, part=32), spread)


@pytest.mark.parametrize(
    ("route", "case", "changes"),
    [
        ("shared-memory", Scatter((9, 20, 21), 1, 1, images=1, groups=1), {"edges": (4, 8, 8)}),
        (
            "products",
            Scatter((12, 21), 2, 64, bf16, images=1),
            {"edges": (4, 8), "words": 2, "ranks_have_bins": False},
        ),
        thorough("products", Scatter((1, 70), 3, 8, f16), {"edges": (1, 32)}),
        thorough("products", Scatter((40, 1), 3, 8, f16), {"edges": (16, 1)}),
        thorough("products", Scatter((3, 1, 20), 2, 8, f32), {"edges": (2, 1, 8)}),
        thorough("shared-memory", Scatter((9, 10, 11), 2, 3, groups=3), {"in_a_bin": (2, 1, 4)}),
        thorough("shared-memory", Scatter((2000,), 3, 5, f16), {"edges": (64,), "in_a_bin": (4,)}),
        thorough("shared-memory", Scatter((1, 2), 30, 40, bf16, images=3, groups=1), {"part": 8}),
        thorough("products", Scatter((5, 9, 7), 2, 24, f16, images=1), {"edges": (4, 4, 4)}),
        thorough("products", Scatter((600,), 3, 10, bf16), {"in_a_bin": (2,)}),
        thorough("products", Scatter((30, 33), 2, 12, f16, groups=1), {"in_a_bin": (4, 4)}),
    ],
)
def test_each_rank_and_width(route, case, changes, kernels):
    gradient = case.compiled(route, **{"part": 64} | changes)
    for spread in SPREADS:
        case.check(gradient, spread)

    # With most samples outside the image, and then all, much of the lists' room is unused.
    offsets, weights, cotangent = case.arrays("a few cells")
    offsets[:, 1::3] = offsets[:, 2::3] = 1e6
    arrays = offsets, weights, cotangent
    assert_close(gradient(*arrays), case.want(*arrays), LIMITS[case.dtype])
    assert not np.any(gradient(offsets + 1e6, weights, cotangent))


@needs_gpu
@pytest.mark.parametrize(
    ("route", "case"),
    [
        ("products", Scatter((90, 131), depth=128, dtype=bf16)),
        ("shared-memory", Scatter((90, 131), depth=40)),
        ("shared-memory", Scatter((50, 61, 70), 1, 1, images=1, groups=1)),
    ],
)
def test_more_blocks_than_run_at_once(route, case, kernels):
    gradient = case.compiled(route)
    for spread in SPREADS:
        case.check(gradient, spread)


@pytest.mark.parametrize("mode", ["bilinear", thorough("nearest"), thorough("bicubic")])
def test_an_op_whose_samples_crowd_its_border_gives_the_same_bits_twice(mode, kernels):
    arrays = {"x": normal(0, (2, 30, 40, 3)), "grid": normal(1, (2, 50, 50, 2), scale=9)}
    options = {"mode": mode, "padding_mode": "border"}
    function = functools.partial(jd.grid_sample, **options, implementation=kernels)
    both = check(function, xla_oracle(function), arrays, route=COLUMNS | SCATTER | PARTS)
    jax.tree.map(assert_array_equal, both(), both())


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    image=st.lists(st.integers(1, 1100), min_size=1, max_size=3),
    taps=st.integers(1, 60),
    depth=st.integers(1, 300),
    dtype=st.sampled_from([bf16, f32]),
    card=st.sampled_from([T4, A100, L4, H100, B200]),
)
def test_entries_fit_their_integers_and_counters_are_fewer_than_samples(
    image, taps, depth, dtype, card
):
    case, samples = Scatter(tuple(image), taps, depth, dtype, 1, 1), math.prod(image) * taps
    hypothesis.assume(max(samples, case.x.size) < 2**31)
    config = select(*case.task, card)
    listing, bins = config.listing, config.tiles.bins
    assert listing.words == 2 or samples << listing.tag_bits <= 2**31
    keys = listing.chunk * (bins + 1 if listing.ranks_have_bins else 1)
    assert keys << listing.tag_bits <= 2**31
    assert math.ceil(samples / listing.chunk) * bins <= 2 * samples + bins
