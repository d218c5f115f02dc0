"""`depthwise_conv` on tensor cores."""

import functools
import math

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxdeform._mosaic.grid import Residency
from jaxdeform._ops.depthwise_conv.planes import Tile
from jaxdeform._ops.depthwise_conv.tensor_cores import Plan, Plans, in_2d
from tests.harness import (
    assert_close,
    bf16,
    cases,
    check,
    cotangent_for,
    f16,
    wide,
    with_gradients,
)
from tests.routes import DEPTHWISE_BANDED, changed, kernel_names
from tests.test_depthwise_activation import Activated
from tests.test_depthwise_conv import Depthwise


def tiled(case, tile, apart=False, splits=2):
    """The op on tensor cores, which `select` keeps for calls too large to interpret."""
    shapes = ((case.x[0], *size, case.x[-1]) for size in (case.out, case.x[1:-1]))
    tiles = (math.prod(tile.counts(in_2d(shape))[:-1]) for shape in shapes)
    forward, backward = (Plan(tile, min(n, splits), Residency(1, 3), 3, 2) for n in tiles)
    plans = Plans(forward, backward, backward if apart else None)
    return case.function(changed(case.function(None), case.arrays(), tensor_cores=plans))


def check_tiled(case, *args, **options):
    check(tiled(case, *args, **options), case.oracle(), case.arrays(), route=DEPTHWISE_BANDED)


def test_matches_the_loop(kernels):
    check_tiled(Depthwise((1, 5, 35, 8), (2, 7), 1, dtype=bf16), Tile(8, (1, 8, 2), 1))


SMALL = {
    "7x7": (Depthwise((3, 19, 21, 24), (7, 7), 1, dtype=f16, bias=True), Tile(16, (2, 4, 2), 4)),
    "13x13": (Depthwise((1, 35, 33, 8), (13, 13), 1, dtype=bf16), Tile(8, (1, 4, 4), 5)),
    "larger than the image": (Depthwise((2, 5, 6, 8), (31, 31), 1, dtype=f16), Tile(8, (1, 4, 4), 5)),
    "one column": (Depthwise((2, 20, 9, 40), (9, 1), 1, dtype=f16), Tile(32, (4, 4, 1), 3)),
    "1-d": (Depthwise((19, 70, 16), (31,), 1, padding=((30, 0),), dtype=f16), Tile(16, (1, 2, 8), 4)),
    "silu": (Activated((3, 9, 18, 24), (7, 7), 1, dtype=bf16), Tile(16, (2, 4, 2), 4)),
    "relu": (Activated((5, 40, 8), (17,), 1, dtype=f16, activation="relu"), Tile(8, (1, 1, 16), 2)),
    "no bias": (Activated((1, 9, 9, 8), (3, 9), 1, dtype=f16, bias=False), Tile(8, (4, 2, 2), 7)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("apart", [False, True])
@cases(SMALL)
def test_more_shapes_match_the_loop(case, apart, kernels):
    check_tiled(*case, apart)


@st.composite
def convs(draw):
    axes = []
    for _ in range(draw(st.sampled_from([2, 1]))):
        image, size = draw(st.integers(1, 36)), draw(st.integers(1, 18))
        low, high = (draw(st.integers(-min(2, image // 3), size + 1)) for _ in range(2))
        axes.append((image, size, (low, max(high, size - image - low))))
    image, size, padding = zip(*axes, strict=True)
    x = draw(st.integers(1, 3)), *image, 8 * draw(st.integers(1, 3))
    return Depthwise(x, size, 1, padding=padding, dtype=f16)


STRIPS = [(1, 4, 4), (4, 2, 2), (1, 1, 16), (16, 1, 1), (2, 8, 1), (1, 2, 8)]
tiles = st.builds(Tile, st.sampled_from([16, 8]), st.sampled_from(STRIPS), st.integers(1, 7))


@pytest.mark.thorough
@hypothesis.settings(max_examples=15)
@hypothesis.given(convs(), tiles, st.booleans(), st.integers(1, 3))
def test_any_geometry_matches_the_loop(kernels, case, tile, apart, splits):
    check_tiled(case, tile, apart, splits)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [Depthwise, functools.partial(Activated, activation="relu")])
def test_what_is_not_finite_reaches_only_its_own_windows(kind, kernels):
    """Not what the zeros of a band, or those around a tile's sources, would add."""
    case = kind((2, 20, 21, 8), (5, 7), 1, dtype=f16)
    arrays = case.arrays()
    cotangent = cotangent_for(case.function(None), arrays)
    for channel, value in enumerate([np.inf, -np.inf, np.nan]):
        arrays["x"][0, 0, 1, channel] = arrays["x"][1, 17, 16, channel + 1] = value
        cotangent[1, 8, 9 + channel, channel + 4] = value
    got = with_gradients(tiled(case, Tile(8, (1, 8, 2), 1)))(arrays, cotangent)
    on_registers = changed(case.function(None), arrays, tensor_cores=None)
    want = with_gradients(case.function(on_registers))(arrays, cotangent)
    assert 0 < np.isfinite(want[1]["kernel"][..., 0]).mean() < 1
    jax.tree.map(functools.partial(assert_allclose, rtol=3e-3, atol=2e-2), wide(got), wide(want))


@pytest.mark.thorough
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("name", ["x", "kernel"])
def test_one_gradient_alone_takes_one_kernel(name, apart, kernels):
    case = Depthwise((2, 5, 9, 8), (2, 7), 1, dtype=f16)
    arrays = case.arrays()
    cotangent = cotangent_for(case.function(None), arrays)
    both = with_gradients(functools.partial(tiled(case, Tile(8, (1, 8, 2), 1), apart), **arrays))
    _, want = case.oracle()(wide(arrays), wide(cotangent))
    assert_close(both({name: arrays[name]}, cotangent)[1], {name: want[name]}, 1e-3)
    backward = jax.jit(lambda *args: both(*args)[1]).lower({name: arrays[name]}, cotangent)
    assert len(kernel_names(backward.as_text())) == 1
