import functools

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxdeform as jd
from jaxdeform._ops.depthwise_conv.kernels import BothGradients
from jaxdeform._ops.depthwise_conv.tiling import InRegisters
from jaxdeform._shapes.window import Window
from tests.support import reference
from tests.support.geometry import Conv, windows
from tests.support.harness import (
    bf16,
    cases,
    check,
    check_large,
    f16,
    needs_gpu,
    normal,
    torch_oracle,
    with_gradients,
)
from tests.support.routes import (
    DEPTHWISE,
    DEPTHWISE_BOTH,
    changed,
    on,
)


class Depthwise(Conv):
    """`features` is the channel multiplier."""

    @property
    def route(self):
        """In registers, with both gradients wanted."""
        steps = {*self.geometry["strides"], *self.geometry["dilation"], self.features}
        short = max(self.size) <= {1: 8, 2: 3, 3: 0}[len(self.size)]
        return DEPTHWISE_BOTH if short and steps == {1} and min(self.x[1:-1]) >= 32 else DEPTHWISE

    def function(self, implementation):
        return functools.partial(jd.depthwise_conv, **self.options, implementation=implementation)

    def oracle(self):
        return functools.partial(reference.depthwise, **self.geometry)

    def arrays(self):
        features = self.x[-1] * self.features
        arrays = {"x": normal(0, self.x, self.dtype)}
        arrays["kernel"] = normal(1, (*self.size, 1, features), self.dtype, 0.2)
        return arrays | ({"bias": normal(2, (features,), self.dtype)} if self.bias else {})


SMALL = {
    "3x3": Depthwise((2, 7, 9, 8), (3, 3), 1, dtype=bf16, bias=True),
    "5x5": Depthwise((2, 6, 9, 2), (5, 5), 1),
    "strided": Depthwise((2, 9, 8, 6), (3, 3), 1, (2, 2), dtype=f16),
    "dilated": Depthwise((1, 11, 13, 4), (3, 3), 1, padding=((4, 4), (3, 5)), dilation=(4, 3)),
    "multiplier": Depthwise((2, 5, 6, 3), (5, 4), 3, (1, 3), bias=True),
    "larger-than-the-image": Depthwise((2, 3, 4, 4), (7, 19), 1),
    "1-d": Depthwise((3, 40, 5), (5,), 1, (4,), ((9, -2),), (6,)),
    "3-d": Depthwise((1, 4, 5, 4, 2), (3, 2, 2), 2, (2, 1, 1)),
}

LARGE = {
    "3x3": Depthwise((9, 57, 55, 144), (3, 3), 1, dtype=bf16),
    "5x5": Depthwise((7, 29, 37, 110), (5, 5), 1, dtype=bf16),
    "strided": Depthwise((5, 112, 111, 40), (5, 5), 1, (2, 2), dtype=f16),
    "31x31": Depthwise((2, 25, 42, 12), (31, 31), 1, dtype=bf16),
    "long": Depthwise((3, 3001, 7), (101,), 2),
    "3-d": Depthwise((2, 9, 17, 19, 24), (3, 7, 7), 1, dilation=(2, 1, 2)),
}


@cases(SMALL)
def test_matches_the_loop(case, implementation):
    route = on(implementation, case.route)
    check(case.function(implementation), case.oracle(), case.arrays(), route=route)


@hypothesis.given(window=windows(), channels=st.integers(1, 9), multiplier=st.integers(1, 2))
def test_any_geometry_matches_the_loop(window, channels, multiplier, implementation):
    image, size, *geometry = window
    case = Depthwise((2, *image, channels), size, multiplier, *geometry)
    route = on(implementation, case.route)
    check(case.function(implementation), case.oracle(), case.arrays(), route=route)


@hypothesis.settings(max_examples=60)
@hypothesis.given(*[st.integers(1, 7)] * 3, st.integers(-3, 9))
def test_covers_are_the_inverse_of_positions(size, stride, dilation, low):
    window = Window.of((60,), (size,), stride, [(low, 2)], dilation)
    pixels, numbers = np.indices((60, window.covers(0)), np.int32).reshape(2, -1)
    found = np.stack([pixels, *window.cover(0, pixels, numbers)], 1).tolist()
    real = [(o, t) for o in range(window.output[0]) for t in range(size)]
    want = [[p, o, t] for o, t in real if 0 <= (p := o * stride - low + t * dilation) < 60]
    assert sorted(f for f in found if tuple(f[1:]) in real) == sorted(want)


@pytest.mark.parametrize("route", [DEPTHWISE, DEPTHWISE_BOTH], ids=["apart", "both"])
def test_a_thread_sums_many_tiles(route, kernels):
    case, tile = Depthwise((5, 33, 3), (2,), 1), InRegisters(1, (8,), (2,), 2, gradient_threads=4)
    backward = BothGradients(tile) if route == DEPTHWISE_BOTH else tile
    few = changed(case.function(None), case.arrays(), backward=backward)
    check(case.function(few), case.oracle(), case.arrays(), route=route)


@pytest.mark.thorough
@hypothesis.settings(max_examples=8)
@hypothesis.given(st.data(), st.integers(1, 2), st.integers(1, 6))
def test_one_kernel_gives_both_gradients_of_any_short_window(kernels, data, rank, channels):
    axes = [st.integers(32, 37), st.integers(1, 8 if rank == 1 else 3), *[st.integers(-1, 9)] * 2]
    image, size, low, high = zip(*(map(data.draw, axes) for _ in range(rank)), strict=True)
    high = [max(h, s - n - lo) for n, s, lo, h in zip(image, size, low, high, strict=True)]
    case = Depthwise((3, *image, channels), size, 1, padding=tuple(zip(low, high, strict=True)))
    check(case.function(kernels), case.oracle(), case.arrays(), route=DEPTHWISE_BOTH)


@pytest.mark.thorough
def test_both_gradients_leave_out_a_nan_that_a_tap_never_reads(kernels):
    case = Depthwise((1, 33, 34, 2), (3, 3), 1)
    arrays, cotangent = case.arrays(), normal(3, case.x)
    arrays["x"][0, 0, 0, 0] = arrays["x"][0, -1, 3, 1] = np.nan
    _, got = with_gradients(case.function(kernels))(arrays, cotangent)
    _, want = case.oracle()(arrays, cotangent)
    assert np.isnan(want["kernel"]).sum() == 4 + 6
    assert_allclose(got["kernel"], want["kernel"], atol=1e-4)


def test_an_infinity_reaches_only_its_own_windows(kernels):
    """Strides and long windows round a thread's taps up, and the extra ones must not be used."""
    spike = jnp.zeros((40, 1)).at[10].set(jnp.inf)
    function = functools.partial(
        jd.depthwise_conv,
        kernel=jnp.ones((33, 1, 1)),
        strides=2,
        padding=16,
        implementation="pallas",
    )
    y, gradients = with_gradients(function)({"x": spike}, spike[:20])
    assert_array_equal(y[:, 0], np.where(abs(2 * np.arange(20) - 10) <= 16, np.inf, 0))
    assert_array_equal(gradients["x"][:, 0], np.where(abs(np.arange(40) - 20) <= 16, np.inf, 0))


@pytest.mark.parametrize(
    ("stride", "length", "want"), [(2, 60, [29] * 3), (1, 31, [29, 29, np.nan])]
)
def test_a_nan_reaches_only_the_taps_that_read_it(stride, length, want, kernels):
    x = jnp.ones((length, 1)).at[-1].set(jnp.nan)
    options = {"strides": stride, "padding": "VALID", "implementation": "pallas"}
    both = with_gradients(functools.partial(jd.depthwise_conv, x, **options))
    _, gradients = both({"kernel": jnp.ones((3, 1, 1))}, jnp.ones((29, 1)))
    assert_array_equal(gradients["kernel"].ravel(), want)


def test_matches_torch(implementation):
    functional = pytest.importorskip("torch.nn.functional")
    case = Depthwise((2, 9, 8, 4), (3, 2), 2, (2, 1), ((1, 1), (2, 2)), (1, 2), bias=True)

    def torch(x, kernel, bias):
        x, kernel = x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1)
        return functional.conv2d(x, kernel, bias, (2, 1), (1, 2), (1, 2), 4).permute(0, 2, 3, 1)

    check(case.function(implementation), torch_oracle(torch), case.arrays())


@needs_gpu
@cases(LARGE)
def test_large_shapes_match_float64_and_repeat_exactly(case, kernels):
    check_large(case.function(None), case.arrays(), kernels, case.route)
