import dataclasses
import functools
import math

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxdeform as jd
from jaxdeform._runtime.op import Kernels
from tests.support import reference
from tests.support.harness import (
    ON_GPU,
    bf16,
    cases,
    check,
    check_large,
    f16,
    f32,
    needs_gpu,
    normal,
    off_the_grid,
    thorough,
    torch_oracle,
    with_gradients,
    xla_oracle,
)
from tests.support.routes import (
    IN_PARTS,
    SCATTER,
    SUMS,
    forcing,
    on,
    selected,
    to_image,
)


@dataclasses.dataclass
class Attention:
    levels: tuple
    points: tuple | int
    queries: int = 5
    heads: int = 2
    depth: int = 4
    dtype: str = f32
    method: str = "bilinear"
    border: str = "zeros"

    @property
    def counts(self):
        return self.points if isinstance(self.points, tuple) else (self.points,) * len(self.levels)

    def function(self, implementation):
        options = {"method": self.method, "border": self.border, "implementation": implementation}
        points = self.points if isinstance(self.points, tuple) else None
        return functools.partial(
            jd.deform_attention, level_shapes=self.levels, points=points, **options
        )

    def oracle(self):
        options = {"levels": self.levels, "method": self.method, "border": self.border}
        return functools.partial(reference.attention, points=self.counts, **options)

    def arrays(self):
        sizes = np.repeat(self.levels, self.counts, axis=0)[:, ::-1]
        shape = (2, self.queries, self.heads, sum(self.counts))
        locations = (off_the_grid((*shape, 2), sizes, margin=2) + 0.5) / sizes
        if not isinstance(self.points, tuple):
            shape = (*shape[:3], len(self.levels), self.points)
        value = (2, sum(map(math.prod, self.levels)), self.heads, self.depth)
        return {
            "value": normal(0, value, self.dtype),
            "locations": locations.reshape(*shape, 2).astype(f32),
            "weights": normal(2, shape, self.dtype),
        }


LEVELS = ((6, 9), (3, 5), (1, 2))
SMALL = {
    "detr": Attention(LEVELS, 4, depth=32, dtype=bf16),
    "d-fine": Attention(LEVELS, (3, 6, 2), heads=5, depth=6, border="caffe"),
    "discrete": Attention(LEVELS, (1, 2, 3), depth=16, dtype=f16, method="discrete"),
}
PYRAMID = ((50, 84), (25, 42), (13, 21), (7, 11), (4, 6), (2, 3))
LARGE = {
    "encoder": Attention(PYRAMID[:4], 4, 5600, 8, 32, bf16, border="mmcv"),
    "six-levels": Attention(PYRAMID, (3, 6, 3, 1, 9, 2), 301, 7, 40),
    "discrete": Attention(PYRAMID[:3], 5, 900, 8, 32, f16, "discrete"),
}
DECODERS = {
    "dino": Attention(PYRAMID[:4], 4, 1100, 7, 32, bf16),
    "d-fine": Attention(PYRAMID[:3], (3, 6, 3), 500, 8, 16, f16, border="caffe"),
    "odd": Attention(PYRAMID, 3, 301, 5, 7, border="mmcv"),
}


@cases(SMALL)
def test_matches_the_loop(case, implementation):
    route = on(implementation, SUMS | SCATTER)
    check(case.function(implementation), case.oracle(), case.arrays(), route=route)


@pytest.mark.parametrize("route", ["products", "shared-memory"])
def test_levels_with_few_samples_a_tile_and_with_many(route, kernels):
    case = Attention(((33, 30), (9, 7), (2, 3)), (1, 2, 5), queries=530, heads=1, depth=24)
    function = case.function(forcing(route))
    check(function, xla_oracle(function), case.arrays(), route=SUMS | IN_PARTS)


@pytest.mark.parametrize(
    "levels, points, run", [(3, 4, 4), thorough(2, 1, 1), thorough(5, 8, 8), thorough(4, 3, 32)]
)
def test_samples_that_are_listed_level_by_level(levels, points, run, kernels):
    """A plane has several steps of samples, and ends in the middle of one."""
    case = Attention(PYRAMID[-levels:], points, queries=75, heads=3)
    function, arrays = case.function(kernels), case.arrays()
    assert selected(function, arrays).scatter.listing.run == run
    check(function, xla_oracle(function), arrays, route=SUMS | to_image(function, arrays))


def test_a_last_batch_of_planes_may_be_short(kernels, device):
    case = Attention(LEVELS, 2, queries=30, heads=5, depth=8)
    config = selected(case.function(None), case.arrays(), device)
    scatter = dataclasses.replace(config.scatter, planes_abreast=3)
    function = case.function(Kernels(device, config=dataclasses.replace(config, scatter=scatter)))
    check(function, case.oracle(), case.arrays())


@hypothesis.settings(max_examples=6 if ON_GPU else 2)
@hypothesis.given(
    levels=st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=1, max_size=5),
    depth=st.integers(1, 20),
)
def test_any_levels_match_the_loop(levels, depth, implementation):
    shapes, points = tuple(level[:2] for level in levels), tuple(level[2] for level in levels)
    case = Attention(shapes, points, depth=depth)
    check(case.function(implementation), case.oracle(), case.arrays())


@pytest.mark.parametrize("method", ["bilinear", "discrete"])
def test_matches_transformers(method, implementation):
    d_fine = pytest.importorskip("transformers.models.d_fine.modeling_d_fine")
    case = Attention(LEVELS, (3, 6, 2), method=method)

    def transformers(value, locations, weights):
        name = "default" if method == "bilinear" else method
        y = d_fine.multi_scale_deformable_attention_v2(
            value, LEVELS, locations, weights, [3, 6, 2], name
        )
        return y + 0 * locations.sum()  # a gradient of zero, where torch would give none

    check(case.function(implementation), torch_oracle(transformers), case.arrays())


def test_4096_bfloat16_queries_on_one_pixel(implementation):
    locations, weights = jnp.full((4096, 1, 1, 1, 2), 0.5), jnp.ones((4096, 1, 1, 1), bf16)

    def attend(value):
        return jd.deform_attention(
            value, [(3, 3)], locations, weights, implementation=implementation
        )

    _, gradients = with_gradients(attend)({"value": jnp.ones((9, 1, 1), bf16)}, weights[..., 0, 0])
    assert_array_equal(gradients["value"].ravel(), [0, 0, 0, 0, 4096, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("method", "want"), [("bilinear", [0, 0, np.nan, 2.5]), ("discrete", [4, 1, np.nan, 4])]
)
def test_huge_and_nan_locations(method, want, implementation):
    value = jnp.array([1, 2, 3, 4], f32).reshape(4, 1, 1)
    first = jnp.array([np.inf, -1e20, np.nan, 0.5], f32).reshape(4, 1, 1, 1) * jnp.ones(
        (1, 1, 1, 2)
    )
    options = {"points": (1,), "method": method, "implementation": implementation}
    y = jd.deform_attention(value, [(2, 2)], first, jnp.ones((4, 1, 1)), **options)
    assert_array_equal(y.ravel(), want)


def test_an_infinite_cotangent_reaches_only_its_own_corners(implementation):
    locations = jnp.array([[0.25, 0.25], [0.75, 0.75]], f32).reshape(2, 1, 1, 1, 2)
    weights, cotangent = jnp.ones((2, 1, 1, 1)), jnp.array([[np.inf], [4]], f32)

    def attend(value):
        return jd.deform_attention(
            value, [(4, 4)], locations, weights, implementation=implementation
        )

    _, gradients = with_gradients(attend)({"value": jnp.ones((16, 1, 1))}, cotangent)
    want = np.zeros((4, 4))
    want[:2, :2], want[2:, 2:] = np.inf, 1
    assert_array_equal(gradients["value"].reshape(4, 4), want)


def test_positions_at_a_pixel_s_edge_round_step_by_step(implementation):
    """On the row `i * i`, the slope tells which cell a sample fell into."""
    width, one = np.float32(167), np.float32(1)
    centres = ((np.arange(1, width - 1) + 0.5) / width).astype(f32)
    across = np.concatenate([centres, np.nextafter(centres, one), np.nextafter(centres, -one)])
    locations = np.stack([across, 0 * across + 0.5], -1).reshape(-1, 1, 1, 1, 2)
    value, weights = np.arange(width, dtype=f32).reshape(-1, 1, 1) ** 2, 0 * locations[..., 0] + 1
    options = {"weights": weights, "implementation": implementation}
    both = with_gradients(functools.partial(jd.deform_attention, value, [(1, 167)], **options))
    slopes = both({"locations": locations}, weights[..., 0, 0])[1]["locations"][..., 0].ravel()
    assert_array_equal(np.round((slopes / width - 1) / 2), np.floor(across * width - one / 2))


def test_no_queries(implementation):
    case = Attention(LEVELS, 2, queries=0)
    y, gradients = with_gradients(case.function(implementation))(case.arrays(), jnp.ones((2, 0, 8)))
    assert y.shape == (2, 0, 8) and not gradients["value"].any()


@needs_gpu
@cases(LARGE | DECODERS)
def test_large_shapes_match_float64_and_repeat_exactly(case, kernels):
    function, arrays = case.function(None), case.arrays()
    check_large(function, arrays, kernels, SUMS | to_image(function, arrays))
