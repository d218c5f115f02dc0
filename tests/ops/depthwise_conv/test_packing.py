"""`depthwise_conv` on rows that hold several sequences. The oracle convolves each one alone."""

import dataclasses
import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxdeform as jd
from tests.support import reference
from tests.support.harness import (
    assert_close,
    bf16,
    cases,
    check,
    check_large,
    f16,
    f32,
    needs_gpu,
    normal,
    with_gradients,
)
from tests.support.routes import DEPTHWISE, DEPTHWISE_BOTH, DEPTHWISE_FUSED, on


@dataclasses.dataclass
class Packed:
    lengths: list  # of each row's sequences
    taps: int
    route: set | None = None
    channels: int = 4
    multiplier: int = 1
    dilation: int = 1
    activation: str | None = None
    dtype: str = f32

    @property
    def ids(self):
        """An id comes again after one other."""
        return np.stack([np.repeat(np.arange(len(row)) % 2, row) for row in self.lengths])

    def function(self, implementation=None):
        options = {"kernel_dilation": self.dilation, "activation": self.activation}
        options |= {"padding": "CAUSAL", "segment_ids": self.ids, "implementation": implementation}
        return functools.partial(jd.depthwise_conv, **options)

    def arrays(self):
        features = self.channels * self.multiplier
        shapes = {"x": (*self.ids.shape, self.channels), "kernel": (self.taps, 1, features)}
        shapes["bias"] = (features,)
        return {n: normal(i, shape, self.dtype) for i, (n, shape) in enumerate(shapes.items())}

    def oracle(self, arrays, cotangent):
        padding = ((self.dilation * (self.taps - 1), 0),)
        alone = functools.partial(
            reference.depthwise, strides=(1,), padding=padding, dilation=(self.dilation,)
        )
        if self.activation:
            alone = functools.partial(reference.activated, alone, self.activation)
        y, gradients = np.zeros_like(cotangent), jax.tree.map(np.zeros_like, arrays)
        for row, lengths in enumerate(self.lengths):
            for start, end in itertools.pairwise(np.cumsum([0, *lengths])):
                own = np.s_[row : row + 1, start:end]
                y[own], its = alone(arrays | {"x": arrays["x"][own]}, cotangent[own])
                gradients["x"][own] = its["x"]
                gradients["kernel"] += its["kernel"]
                gradients["bias"] += its["bias"]
        return y, gradients

    def check(self, implementation):
        route = self.route and on(implementation, self.route)
        check(self.function(implementation), self.oracle, self.arrays(), route=route)


# Tiles are 16 long, so these end on a tile's edge and beside one. Some are shorter than the window.
ROWS = [[16, 1, 2, 13, 16], [15, 2, 1, 1, 14, 15], [48]]
ROUTES = {
    "through-activation": Packed(ROWS, 4, DEPTHWISE_FUSED, activation="silu", dtype=bf16),
    "both-gradients": Packed(ROWS, 3, DEPTHWISE_BOTH),
    "registers": Packed(ROWS, 3, DEPTHWISE, multiplier=2, dilation=2, activation="relu"),
}
MORE = {
    "one tap": Packed(ROWS, 1, DEPTHWISE_FUSED, activation="silu"),
    "long": Packed(ROWS, 37, DEPTHWISE, channels=8, dtype=f16),
    "longer than the row": Packed([[2, 5]], 4, DEPTHWISE, dilation=3),
}


@cases(ROUTES)
def test_each_sequence_is_as_if_alone(case, implementation):
    case.check(implementation)


@pytest.mark.thorough
@cases(MORE)
def test_more_windows(case, implementation):
    case.check(implementation)


@pytest.mark.thorough
@hypothesis.given(
    st.lists(st.integers(1, 17), min_size=1, max_size=6),
    *(st.integers(1, most) for most in (9, 5, 2, 3)),
    st.sampled_from([None, "silu"]),
)
def test_any_packing(implementation, lengths, taps, channels, multiplier, dilation, activation):
    rows = [lengths, lengths[::-1]]
    Packed(rows, taps, None, channels, multiplier, dilation, activation).check(implementation)


@cases(ROUTES)
def test_what_is_not_finite_stays_in_its_sequence(case, implementation):
    arrays, both = case.arrays(), with_gradients(case.function(implementation))
    dy = normal(9, (*case.ids.shape, case.channels * case.multiplier), case.dtype)
    clean, inside = both(arrays, dy), np.zeros(case.ids.shape, bool)
    inside[0, 19:32] = True
    arrays["x"], dy = (
        np.where(inside[..., None], bad, a).astype(a.dtype)
        for bad, a in [(np.inf, arrays["x"]), (np.nan, dy)]
    )
    y, gradients = both(arrays, dy)
    for got, want in (y, clean[0]), (gradients["x"], clean[1]["x"]):
        assert not np.isfinite(np.float32(got)[inside]).all()
        assert_array_equal(got[~inside], want[~inside])


def test_both_layers_take_the_ids():
    case = Packed(ROWS, 4, activation="silu")
    arrays, fields = case.arrays(), {"padding": "CAUSAL", "activation": "silu"}
    x, want = arrays.pop("x"), case.function()(**case.arrays())
    layer = jd.nnx.DepthwiseConv(4, (4,), **fields, rngs=nnx.Rngs(0))
    nnx.update(layer, arrays)
    linen = jd.linen.DepthwiseConv((4,), **fields).apply({"params": arrays}, x, case.ids.tolist())
    assert_close([layer(x, segment_ids=case.ids), linen], [want, want], 1e-6)


def test_it_exports_at_any_length():
    def function(x, ids):
        return jd.depthwise_conv(x, jnp.ones((3, 1, 1)), padding="CAUSAL", segment_ids=ids)

    shape = jax.export.symbolic_shape("b, n")
    types = jax.ShapeDtypeStruct((*shape, 1), f32), jax.ShapeDtypeStruct(shape, "int32")
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])(*types)
    y = exported.call(np.ones((1, 6, 1), f32), np.int32([[0, 0, 0, 0, 1, 1]]))
    assert y.ravel().tolist() == [1, 2, 3, 3, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"padding": "SAME"}, 'needs a 1-D kernel, padding="CAUSAL"'),
        ({"padding": [(3, 0)]}, 'padding="CAUSAL"'),
        ({"strides": 2}, "a stride of 1"),
        ({"segment_ids": np.zeros((3, 48))}, "array of integers"),
        ({"segment_ids": np.zeros(48, int)}, r"must have shape \(3, 48\)"),
    ],
)
def test_what_it_cannot_keep_apart_is_refused(change, message):
    case = Packed(ROWS, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        case.function()(**case.arrays(), **change)


@needs_gpu
@pytest.mark.parametrize(
    ("activation", "route"), [("silu", DEPTHWISE_FUSED), (None, DEPTHWISE_BOTH)]
)
def test_large_rows_match_float64_and_repeat_exactly(activation, route, kernels):
    rows = [[700, 3, 1345], [1] * 48 + [2000], [2048]]
    case = Packed(rows, 4, channels=1030, activation=activation, dtype=bf16)
    check_large(case.function(), case.arrays(), kernels, route)
