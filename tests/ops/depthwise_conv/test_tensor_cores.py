"""`depthwise_conv` on tensor cores."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxdeform._mosaic.grid import Residency
from jaxdeform._ops.depthwise_conv.tensor_cores.kernels import OnTensorCores, Work, in_2d
from jaxdeform._ops.depthwise_conv.tensor_cores.planes import TileShape
from jaxdeform._runtime.device import H100, T4
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import names
from tests.ops.depthwise_conv.test_activation import Activated
from tests.ops.depthwise_conv.test_depthwise_conv import Depthwise
from tests.support.harness import (
    assert_close,
    bf16,
    cases,
    check,
    check_large,
    cotangent_for,
    f16,
    f32,
    kernels_in,
    needs_gpu,
    wide,
    with_gradients,
)
from tests.support.routes import DEPTHWISE_BANDED, changed, forcing, kernel_names, selected


@pytest.fixture
def kernels(kernels, device):
    if not device.has_mma:
        pytest.skip("a T4 keeps its tiles in registers")
    return kernels


def tiled(case, tile, splits=2, warpgroups=1):
    """The op with this tile, on so few blocks that each takes several."""
    work = Work(in_2d(case.size, 2), in_2d(case.x), case.dtype)
    plan = OnTensorCores(work, tile, splits, Residency(1, 3, warpgroups), 3, prefetch=splits > 1)
    return case.function(changed(case.function(None), case.arrays(), forward=plan, backward=plan))


def check_tiled(case, *args):
    check(tiled(case, *args), case.oracle(), case.arrays(), route=DEPTHWISE_BANDED)


def config(case, device=H100):
    types = {"x": case.x, "kernel": (*case.size, 1, case.x[-1] * case.features)}
    return selected(case.function(None), {n: Spec(s, case.dtype) for n, s in types.items()}, device)


both_blocks = pytest.mark.parametrize("warpgroups", [1, 2])


@both_blocks
def test_matches_the_loop(warpgroups, kernels):
    case = Depthwise((1, 5, 35, 8), (2, 7), 1, dtype=bf16)
    check_tiled(case, TileShape(8, (1, 8, 2), 1), 2, warpgroups)


SQUARE = TileShape(8, (1, 4, 4), 5)
SMALL = {
    "7x7": (
        Depthwise((3, 19, 21, 24), (7, 7), 1, dtype=f16, bias=True),
        TileShape(16, (2, 4, 2), 4),
    ),
    "13x13": (Depthwise((1, 35, 33, 8), (13, 13), 1, dtype=bf16), SQUARE),
    "larger than the image": (Depthwise((2, 5, 6, 8), (31, 31), 1, dtype=f16), SQUARE),
    "one column": (Depthwise((2, 20, 9, 40), (9, 1), 1, dtype=f16), TileShape(32, (4, 4, 1), 3)),
    "1-d": (
        Depthwise((19, 70, 16), (31,), 1, padding=((30, 0),), dtype=f16),
        TileShape(16, (1, 2, 8), 4),
    ),
    "silu": (Activated((3, 9, 18, 24), (7, 7), 1, dtype=bf16), TileShape(16, (2, 4, 2), 4)),
    "relu": (
        Activated((5, 40, 8), (17,), 1, dtype=f16, activation="relu"),
        TileShape(8, (1, 1, 16), 2),
    ),
    "no bias": (
        Activated((1, 9, 9, 8), (3, 9), 1, dtype=f16, bias=False),
        TileShape(8, (4, 2, 2), 7),
    ),
}


@pytest.mark.thorough
@both_blocks
@cases(SMALL)
def test_more_shapes_match_the_loop(case, warpgroups, kernels):
    check_tiled(*case, 2, warpgroups)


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


STRIPS = [(1, 4, 4), (4, 2, 2), (1, 1, 16), (4, 4, 1), (2, 8, 1), (1, 2, 8)]
tiles = st.builds(TileShape, st.just(8), st.sampled_from(STRIPS), st.integers(1, 7))


@pytest.mark.thorough
@hypothesis.settings(max_examples=15)
@hypothesis.given(convs(), tiles, st.integers(1, 3), st.integers(1, 2))
def test_any_geometry_matches_the_loop(kernels, case, tile, splits, warpgroups):
    check_tiled(case, tile, splits, warpgroups)


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "warpgroups"), [(Depthwise, 1), (Depthwise, 2), (Activated, 1)])
def test_what_is_not_finite_reaches_only_its_own_windows(kind, warpgroups, kernels):
    """Not what the zeros of a band, or those around a tile's sources, would add."""
    case = kind((2, 20, 21, 8), (5, 7), 1, dtype=f16)
    arrays = case.arrays()
    cotangent = cotangent_for(case.function(None), arrays)
    for channel, value in enumerate([np.inf, -np.inf, np.nan]):
        arrays["x"][0, 0, 1, channel] = arrays["x"][1, 17, 16, channel + 1] = value
        cotangent[1, 8, 9 + channel, channel + 4] = value
    got = with_gradients(tiled(case, TileShape(8, (1, 8, 2), 2), 2, warpgroups))(arrays, cotangent)
    with np.errstate(all="ignore"):
        want = case.oracle()(wide(arrays), wide(cotangent))
    assert kind is Activated or 0 < np.isfinite(want[1]["kernel"][..., 0]).mean() < 1
    jax.tree.map(functools.partial(assert_allclose, rtol=3e-3, atol=3e-2), wide(got), want)


@pytest.mark.thorough
def test_an_infinite_tap_reaches_only_its_own_channel(kernels):
    case = Depthwise((1, 6, 20, 8), (3, 7), 1, padding=((0, 0), (0, 0)), dtype=f16)
    arrays = {name: np.ones_like(array) for name, array in case.arrays().items()}
    arrays["kernel"][1, 2, 0, 3] = np.inf
    y = jax.jit(tiled(case, TileShape(8, (1, 8, 2), 1)))(**arrays)
    assert_array_equal(y, np.broadcast_to(np.where(np.arange(8) == 3, np.inf, 21), y.shape))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["x", "kernel"])
def test_one_gradient_alone(name, kernels):
    case = Depthwise((2, 5, 9, 8), (2, 7), 1, dtype=f16)
    arrays = case.arrays()
    cotangent = cotangent_for(case.function(None), arrays)
    both = with_gradients(functools.partial(tiled(case, TileShape(8, (1, 8, 2), 1)), **arrays))
    _, want = case.oracle()(wide(arrays), wide(cotangent))
    assert_close(both({name: arrays[name]}, cotangent)[1], {name: want[name]}, 1e-3)


# A small call that `select` itself puts on tensor cores.
CHOSEN = Depthwise((2, 12, 20, 8), (11, 11), 1, dtype=f16)


@pytest.mark.thorough
def test_one_kernel_gives_both_gradients():
    arrays = CHOSEN.arrays()
    gradients = jax.grad(lambda arrays: CHOSEN.function("pallas")(**arrays).sum())
    assert kernels_in(gradients, arrays) == [*DEPTHWISE_BANDED]


@pytest.mark.thorough
def test_a_batch_in_chunks(kernels, batches):
    function = CHOSEN.function(forcing("tensor-cores", max_elements=1))
    check(function, CHOSEN.oracle(), CHOSEN.arrays(), route=DEPTHWISE_BANDED)
    assert batches == {1}


@pytest.mark.thorough
def test_under_transformations(kernels):
    """The conformance tests are in float32, which never takes this route."""

    def program(implementation, x, kernel):
        function = CHOSEN.function(implementation)
        step = jax.grad(lambda *arrays: jnp.sin(function(*arrays).astype(f32)).sum(), (0, 1))
        return {
            "per example": jax.vmap(step, (0, None))(x, kernel),
            "vmap kernel": jax.vmap(step, (None, 0))(x, jnp.stack([kernel, -kernel])),
            "jvp": jax.jvp(function, (x, kernel), (x[::-1], kernel[::-1])),
        }

    arrays = CHOSEN.arrays()
    got, want = (jax.jit(functools.partial(program, i)).lower(**arrays) for i in (kernels, "xla"))
    assert set(kernel_names(got.as_text())) == DEPTHWISE_BANDED
    assert_close(got.compile()(**arrays), want.compile()(**arrays), 3e-3)


CONVNEXT = Depthwise((64, 56, 56, 96), (7, 7), 1, dtype=bf16)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": f32},
        {"size": (3, 3)},
        {"strides": (1, 2)},
        {"dilation": (2, 1)},
        {"features": 2},
        {"x": (64, 56, 56, 100)},
        {"x": (8, 8, 56, 56, 96), "size": (1, 7, 7)},
        {"size": (1, 1001)},
    ],
    ids=str,
)
def test_what_stays_in_registers(change):
    fields = {"x": CONVNEXT.x, "size": CONVNEXT.size, "features": 1, "dtype": bf16}
    assert set(names(config(CONVNEXT))) == {"tensor-cores"}
    assert "tensor-cores" not in names(config(Depthwise(**fields | change)))


def test_a_t4_stays_in_registers():
    assert set(names(config(CONVNEXT, T4))) == {"registers"}


def test_a_large_window_takes_one_block_of_two_warpgroups():
    plan = config(Depthwise((24, 64, 64, 96), (27, 27), 1, dtype=bf16)).forward
    assert (plan.residency.blocks, plan.residency.warpgroups) == (1, 2) and plan.prefetch


def test_a_pass_that_is_bound_by_memory_takes_several_blocks_and_no_prefetch():
    plan = config(Depthwise((64, 2048, 768), (33,), 1, dtype=bf16)).forward
    assert plan.residency.blocks > 1 and plan.residency.warpgroups == 1 and not plan.prefetch


LARGE = {
    "7x9": Depthwise((33, 27, 61, 80), (7, 9), 1, dtype=bf16),
    "13x13": Depthwise((37, 15, 13, 40), (13, 13), 1, dtype=f16),
    "31x31": Depthwise((2, 25, 42, 16), (31, 31), 1, dtype=bf16),
    "1-d": Depthwise((7, 3001, 272), (63,), 1, padding=((62, 0),), dtype=f16),
    "silu": Activated((9, 27, 31, 80), (13, 15), 1, dtype=bf16),
}


@needs_gpu
@cases(LARGE)
def test_large_shapes_match_float64_and_repeat_exactly(case, kernels):
    check_large(case.function(None), case.arrays(), kernels, DEPTHWISE_BANDED)
