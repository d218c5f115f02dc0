"""The gradient to the image on each of its general routes, against a scatter in NumPy's float64."""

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
from jaxdeform._sampling.image_gradient import ByBins, image_gradient
from jaxdeform._sampling.image_gradient import config as routes
from jaxdeform._sampling.image_gradient.by_bins import config as bins
from jaxdeform._sampling.image_gradient.by_sorting import config as sorting
from jaxdeform._sampling.image_gradient.by_sorting.counting.kernels import CountingSort, Parts
from jaxdeform._sampling.layouts import Columns
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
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
from tests.support.routes import (
    BINS,
    COLUMNS,
    ONE_BIN,
    RADIX_SORTING,
    SORTING,
    SORTING_IN_PARTS,
    card_under_test,
    kernel_names,
)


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
        points = Points(Spec((*self.shape, rank), f32), Spec(self.shape, f32))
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
        return offsets.astype(f32), normal(2, self.shape), cotangent

    def want(self, offsets, weights, cotangent):
        positions, result = self.starts() + wide(offsets), np.zeros(self.x.shape)
        image, _, group, _ = np.indices(self.shape)
        for corner in itertools.product((0, 1), repeat=len(self.image)):
            pixel = np.floor(positions) + corner
            inside = ((pixel >= 0) & (pixel < self.image)).all(-1)
            factor = (1 - abs(positions[inside] - pixel[inside])).prod(-1) * weights[inside]
            flat = np.ravel_multi_index(pixel[inside].astype(int).T, self.image)
            rows = wide(cotangent).swapaxes(2, 3)[inside] * factor[:, None]
            np.add.at(result, (image[inside], flat, group[inside]), rows)
        return result

    def compiled(self, config, route):
        def gradient(offsets, weights, cotangent):
            points = Points(offsets, weights)
            return image_gradient(config, self.sampler, self.x, points, self.layout, cotangent)

        with target.building_for(None, card_under_test().capability):
            lowered = jax.jit(gradient).lower(*self.arrays())
        assert set(kernel_names(lowered.as_text())) == route
        return lowered.compile()

    def by_bins(self, device, **changes):
        config = dataclasses.replace(bins.select(*self.task, device), **changes)
        return self.compiled(config, BINS if config.tiles.count > 1 else ONE_BIN)

    def by_counting(self, device, parts=None, **changes):
        config = sorting.select(*self.task, device)
        sort = dataclasses.replace(config.sort, parts=parts, **changes)
        config = dataclasses.replace(config, sort=sort, prefetches=2)
        return self.compiled(config, SORTING_IN_PARTS if parts else SORTING)

    def by_counting_in_parts(self, device):
        """With these, some zones are crowded and some not, and few fit in shared memory."""
        parts = Parts(200, crowd=280, samples_in_flight=1, counts_in_flight=3)
        return self.by_counting(device, parts, staged=150)

    def by_radix(self, device):
        config, sort = sorting.select(*self.task, device), sorting.radix_sort(self.sampler)
        return self.compiled(dataclasses.replace(config, sort=sort), RADIX_SORTING)

    def check(self, gradient, spread="usual"):
        arrays = self.arrays(spread)
        first = gradient(*arrays)
        assert_close(first, self.want(*arrays), LIMITS[self.dtype])
        assert_array_equal(gradient(*arrays), first)


SPREADS = "usual", "uniform", "a few cells", "one cell"
each_route = pytest.mark.parametrize(
    "route", ["by_bins", "by_counting_in_parts", thorough("by_counting"), thorough("by_radix")]
)


@each_route
def test_hostile_offsets_and_cotangents(route, kernels, device):
    case = Scatter((23, 19))
    gradient = getattr(case, route)(device)
    for spread in SPREADS:
        case.check(gradient, spread)

    # A region, and a channel, a million times as dim as the rest are each right on their own.
    offsets, weights, cotangent = case.arrays()
    cotangent[:, 8 * 19 :] *= 1e-6
    cotangent[..., 0] *= 1e-6
    got, want = gradient(offsets, weights, cotangent), case.want(offsets, weights, cotangent)
    for dim in np.s_[:, -3 * 19 :], np.s_[..., 0]:
        assert_close(got[dim], want[dim], 1e-5)

    # What is not finite reaches its own corners, in its own channel.
    offsets[0, :4, 0, 0, 0] = np.nan, np.inf, -1e20, 3e9
    cotangent[0, :4, 0, 0], cotangent[1, 200, :3, 1, 2:4] = np.nan, [np.inf, np.nan]
    with np.errstate(invalid="ignore"):
        got, want = gradient(offsets, weights, cotangent), case.want(offsets, weights, cotangent)
    assert 8 <= (~np.isfinite(want)).sum() <= 24
    assert_array_equal(*(np.where(np.isfinite(a), 0, a) for a in (got, want)))


@hypothesis.settings(max_examples=12 if ON_GPU else 2)
@hypothesis.given(
    image=st.sampled_from([(17, 14), (700,), (9, 12, 11), (1, 70), (41, 2), (5, 6), (2, 3, 40)]),
    taps=st.sampled_from([4, 1, 11, 25]),
    depth=st.integers(1, 40),
    dtype=st.sampled_from([bf16, f32, f16]),
    spread=st.sampled_from(SPREADS),
)
def test_bins_on_any_geometry(image, taps, depth, dtype, spread, kernels, device):
    """With small batches and parts, most bins have several of each."""
    taps = taps if ON_GPU else min(taps, 1 + 600 // math.prod(image))
    case = Scatter(image, taps, depth, dtype, groups=1)
    case.check(case.by_bins(device, batch=128, part=256), spread)


@pytest.mark.parametrize(
    "case",
    [
        thorough(Scatter((9, 20, 21), taps=1, depth=1, images=1, groups=1)),
        thorough(Scatter((2000,), taps=3, depth=5, dtype=f16)),
        thorough(Scatter((24, 21), taps=2, depth=32, dtype=bf16, images=1)),
    ],
)
def test_bins_in_each_rank(case, kernels, device):
    gradient = case.by_bins(device)
    for spread in SPREADS:
        case.check(gradient, spread)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case",
    [
        Scatter((9, 10, 11), taps=2, depth=3, images=1, groups=3),
        Scatter((2000,), taps=1, depth=5, dtype=f16),
        Scatter((1, 2), taps=30, depth=40, dtype=bf16, images=3, groups=1),
        Scatter((130, 70), taps=4, depth=1, images=1, groups=1),
    ],
    ids=["volume", "line", "dense", "many-zones"],
)
def test_counting_on_any_geometry(case, kernels, device):
    gradient = case.by_counting_in_parts(device)
    for spread in SPREADS:
        case.check(gradient, spread)

    # With most samples outside the image, and then all, much of the entries' room is unused.
    offsets, weights, cotangent = case.arrays("a few cells")
    offsets[:, 1::3] = offsets[:, 2::3] = 1e6
    arrays = offsets, weights, cotangent
    assert_close(gradient(*arrays), case.want(*arrays), LIMITS[case.dtype])
    assert not np.any(gradient(offsets + 1e6, weights, cotangent))


@needs_gpu
@each_route
@pytest.mark.parametrize(
    "case",
    [Scatter((90, 131), depth=16, dtype=bf16), Scatter((50, 61, 70), 1, 1, images=1, groups=1)],
)
def test_more_blocks_than_run_at_once(case, route, kernels, device):
    gradient = getattr(case, route)(device)
    for spread in SPREADS:
        case.check(gradient, spread)


@pytest.mark.parametrize("mode", ["bilinear", thorough("nearest")])
def test_an_op_takes_bins_for_a_large_image_and_gives_the_same_bits_twice(mode, kernels):
    arrays = {"x": normal(0, (2, 30, 40, 3)), "grid": normal(1, (2, 50, 50, 2), scale=0.7)}
    options = {"mode": mode, "padding_mode": "border"}
    function = functools.partial(jd.grid_sample, **options, implementation=kernels)
    route = COLUMNS | (BINS if mode == "bilinear" else ONE_BIN)
    both = check(function, xla_oracle(function), arrays, route=route)
    jax.tree.map(assert_array_equal, both(), both())


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    image=st.lists(st.integers(1, 400), min_size=1, max_size=3),
    taps=st.integers(1, 60),
    depth=st.integers(1, 32),
    card=st.sampled_from([T4, A100, L4, H100, B200]),
)
def test_bins_keep_their_strips_apart(image, taps, depth, card):
    case = Scatter(tuple(image), taps, depth, images=1, groups=1)
    config = bins.select(*case.task, card)
    hypothesis.assume(config)
    steps = [min(edge - 1, 1) for edge in config.tiles.edges]
    assert np.ravel_multi_index(steps, config.tiles.edges) <= config.walk.strip
    assert config.tiles.cells <= 8 * config.walk.strip and config.part % config.batch == 0


@pytest.mark.parametrize(
    ("case", "binned"),
    [
        (Scatter((64, 64), groups=8), True),
        (Scatter((7, 7), depth=16, groups=64), True),
        (Scatter((2160, 3840), taps=1, depth=3, groups=1), True),
        (Scatter((256, 256), taps=1, depth=16, groups=1), True),
        (Scatter((64, 64), depth=64), False),
        (Scatter((256, 256), taps=1, depth=32), False),
        (Scatter((3, 3), images=70_000), False),
    ],
)
def test_narrow_groups_with_enough_samples_take_bins(case, binned):
    assert isinstance(routes.select(*case.task, H100), ByBins) == binned


@pytest.mark.parametrize(
    ("case", "counted", "split"),
    [
        (Scatter((25, 42), depth=512, groups=1), True, False),
        (Scatter((100, 168), depth=128, images=8, groups=1), True, True),
        (Scatter((724, 724), depth=64, groups=1), False, None),
        (Scatter((3, 3), images=70_000), False, None),
    ],
)
def test_counting_takes_planes_of_a_moderate_size_and_splits_the_larger(case, counted, split):
    sort = sorting.select(*case.task, H100).sort
    assert isinstance(sort, CountingSort) == counted
    assert not counted or bool(sort.parts) == split


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    image=st.lists(st.integers(1, 1100), min_size=1, max_size=3),
    taps=st.integers(1, 60),
    images=st.integers(1, 64),
    card=st.sampled_from([T4, A100, L4, H100, B200]),
)
def test_counting_fits_its_integers(image, taps, images, card):
    case = Scatter(tuple(image), taps, images=images, groups=1)
    sort, samples = sorting.select(*case.task, card).sort, math.prod(image) * taps
    if isinstance(sort, CountingSort):
        chunk, zones = sort.chunking.chunk, sort.zones
        assert samples << zones.most_bits <= 2**31 and chunk < 2**16
        assert not sort.parts or sort.parts.samples <= sort.parts.crowd < 2**16
        # The table of runs takes less than the radix sort's pairs would.
        assert math.ceil(samples / chunk) * zones.count <= 2 * samples + zones.count
