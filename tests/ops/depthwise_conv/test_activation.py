"""`depthwise_conv` with an activation."""

import dataclasses
import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxdeform as jd
from jaxdeform._ops.depthwise_conv.fused_backward import ThroughActivation
from jaxdeform._runtime import lowering
from jaxdeform._runtime.launch import Launch
from jaxdeform._runtime.op import AsIfLarge
from tests.conformance import gradients
from tests.conformance.test_export import assert_works_for_any_image
from tests.conformance.test_sharding import unpartitionable
from tests.ops.depthwise_conv.test_depthwise_conv import Depthwise
from tests.support import reference
from tests.support.geometry import windows
from tests.support.harness import (
    ON_GPU,
    assert_close,
    bf16,
    cases,
    check,
    check_large,
    f16,
    kernels_in,
    lowered_for_cuda,
    needs_gpu,
    normal,
    thorough,
    torch_oracle,
    with_gradients,
)
from tests.support.routes import DEPTHWISE_FUSED, changed, forcing, on, selected


@dataclasses.dataclass
class Activated(Depthwise):
    bias: bool = True
    activation: str = "silu"
    fused: bool = False  # whether its backward pass is one kernel

    @property
    def options(self):
        return super().options | {"activation": self.activation}

    @property
    def route(self):
        return DEPTHWISE_FUSED if self.fused else super().route

    def oracle(self):
        return functools.partial(reference.activated, super().oracle(), self.activation)

    def check(self, implementation):
        route = on(implementation, self.route)
        check(self.function(implementation), self.oracle(), self.arrays(), route=route)


def causal(x, taps, **fields):
    return Activated(x, (taps,), 1, padding=((taps - 1, 0),), fused=True, **fields)


MAMBA = causal((2, 19, 6), 4, dtype=bf16)
STRIDED = Activated((2, 5, 4, 2), (2, 3), 2, (2, 1), activation="relu", dtype=f16)
SMALL = {
    "8 taps, few pixels": causal((3, 5, 8), 8),
    "one tap, no bias": causal((2, 17, 3), 1, bias=False, activation="relu"),
    "cut padding": Activated((2, 40, 2), (3,), 1, padding=((-20, -17),), fused=True, dtype=f16),
    "wide padding": Activated((2, 3, 2), (3,), 1, padding=((20, 17),), fused=True),
    "9 taps": Activated((2, 20, 4), (9,), 1),
    "dilated": Activated((2, 20, 4), (3,), 1, dilation=(2,), bias=False),
    "multiplier": Activated((2, 9, 3), (4,), 2),
    "3x3": Activated((2, 7, 9, 8), (3, 3), 1, dtype=bf16),
    "7x7": Activated((2, 5, 6, 4), (7, 7), 1, activation="relu"),
}
LARGE = {
    "causal": causal((3, 2051, 1030), 4, dtype=bf16),
    "causal, float32": causal((5, 3001, 257), 8),
    "3x3": Activated((9, 57, 55, 144), (3, 3), 1, dtype=bf16, activation="relu"),
    "long": Activated((3, 3001, 7), (101,), 2),
}


@cases({"mamba": MAMBA, "strided": STRIDED})
def test_matches_the_loop(case, implementation):
    case.check(implementation)


@pytest.mark.thorough
@cases(SMALL)
def test_more_shapes_match_the_loop(case, implementation):
    case.check(implementation)


@hypothesis.given(
    x=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 6)),
    taps=st.integers(1, 4),
    padding=st.tuples(st.integers(-2, 5), st.integers(-2, 5)),
    bias=st.booleans(),
    activation=st.sampled_from(["relu", "silu"]),
)
def test_any_short_window_matches_the_loop(x, taps, padding, bias, activation, kernels):
    padding = padding[0], max(padding[1], taps - x[1] - padding[0])
    fields = {"padding": (padding,), "bias": bias, "activation": activation, "fused": True}
    Activated(x, (taps,), 1, **fields).check(kernels)


@pytest.mark.thorough
@hypothesis.given(
    windows(), st.integers(1, 9), st.integers(1, 2), st.sampled_from(["silu", "relu"])
)
def test_any_geometry_matches_the_loop(implementation, window, channels, multiplier, activation):
    image, size, *geometry = window
    case = Activated((2, *image, channels), size, multiplier, *geometry, activation=activation)
    check(case.function(implementation), case.oracle(), case.arrays())


@pytest.mark.thorough
@cases({"mamba": MAMBA, "strided": STRIDED})
def test_shifted_slices_match_the_loop(case):
    check(case.function(AsIfLarge()), case.oracle(), case.arrays())


def test_a_thread_sums_tiles_of_several_images(kernels):
    case = causal((5, 7, 3), 2)
    few_threads = ThroughActivation(width=1, targets=3, gradient_threads=6)
    case.check(changed(case.function(None), case.arrays(), backward=few_threads))


@pytest.mark.thorough
@cases({"mamba": MAMBA, "strided": STRIDED})
def test_a_batch_in_chunks(case, kernels, batches):
    case.check(forcing(None, max_elements=1))
    assert batches == {1}


@pytest.mark.parametrize("activation", ["silu", thorough("relu")])
def test_matches_torch(activation, implementation):
    functional = pytest.importorskip("torch.nn.functional")
    case = causal((2, 7, 4), 4, activation=activation)

    def torch(x, kernel, bias):
        z = functional.conv1d(x.permute(0, 2, 1), kernel.permute(2, 1, 0), bias, 1, 3, 1, 4)
        return getattr(functional, activation)(z[..., :7]).permute(0, 2, 1)

    check(case.function(implementation), torch_oracle(torch), case.arrays())


def on_route(fused, function):
    return functools.partial(function, implementation=forcing(None if fused else "registers"))


either_route = pytest.mark.parametrize("fused", [True, thorough(False)])


@either_route
@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_extreme_sums_give_what_jax_does(activation, fused, kernels):
    sizes = np.float32([0, 1e-20, 1, 20, 80, 100, 1e4, 1e30, 3e38, np.inf, np.nan])
    z = np.concatenate([sizes, -sizes])
    arrays = {"x": z[None], "kernel": np.ones((1, 1, len(z)), np.float32), "bias": np.zeros_like(z)}
    function = on_route(fused, functools.partial(jd.depthwise_conv, activation=activation))
    y, got = with_gradients(function)(arrays, np.ones_like(z[None]))
    want, slope = jax.jit(jax.vmap(jax.value_and_grad(getattr(jax.nn, activation))))(z)
    with np.errstate(invalid="ignore"):
        pairs = (
            (y, want),
            (got["x"], slope),
            (got["bias"], slope),
            (got["kernel"], z * np.array(slope)),
        )
    for found, expected in pairs:
        assert_allclose(found.ravel(), expected, rtol=2e-5, atol=1e-37)


@either_route
def test_a_nan_that_no_output_reads_reaches_no_gradient(fused, kernels):
    """The padding cuts off both ends, but tiles and their halos still cover them."""
    case = Activated((2, 7, 1), (3,), 1, padding=((-1, -1),))
    arrays, cotangent = case.arrays(), normal(3, (2, 3, 1))
    want = case.oracle()(arrays, cotangent)
    arrays["x"][:, [0, -1]] = np.nan
    both = with_gradients(on_route(fused, case.function(None)))
    assert_close(both(arrays, cotangent), want, 1e-5)


@pytest.mark.parametrize("implementation", ["xla", "pallas", thorough(AsIfLarge())])
def test_the_sum_is_not_rounded_before_the_activation(implementation, kernels):
    """In bfloat16, 256 + 1 is 256, and so is the bias."""
    x, bias = np.array([[256], [1]], jnp.bfloat16), np.float32([-256.5])
    options = {"padding": "VALID", "activation": "relu", "implementation": implementation}
    y = jd.depthwise_conv(x, np.ones((2, 1, 1), jnp.bfloat16), bias, **options)
    assert_array_equal(y, np.array([[0.5]], jnp.bfloat16), strict=True)


@pytest.mark.thorough
@either_route
def test_any_choice_of_gradients(fused, kernels):
    case = causal((2, 6, 2), 3)
    arrays, cotangent = case.arrays(), normal(3, case.x)
    _, want = case.oracle()(arrays, cotangent)
    function = on_route(fused, case.function(None))
    for names in (*itertools.combinations(arrays, 1), *itertools.combinations(arrays, 2)):
        both = with_gradients(functools.partial(function, **arrays))
        _, got = both({name: arrays[name] for name in names}, cotangent)
        assert_close(got, {name: want[name] for name in names}, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["x", "kernel", "bias"])
def test_gradients_that_nobody_asked_for_are_not_computed(name):
    def gradient(case):
        function = functools.partial(case.function("pallas"), **case.arrays())
        return jax.grad(lambda array: function(**{name: array}).sum()), case.arrays()[name]

    (call,) = (s for s in lowered_for_cuda(*gradient(MAMBA)).splitlines() if "@mosaic_gpu" in s)
    assert call.rsplit("->", 1)[1].count("tensor") == 1
    more = {"x": ["depthwise_correlate"], "kernel": ["depthwise_kernel_gradient"], "bias": []}
    assert kernels_in(*gradient(STRIDED)) == ["depthwise_correlate", *more[name]]


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_the_backward_pass_saves_only_the_operands(implementation):
    arrays, function = STRIDED.arrays(), STRIDED.function(implementation)
    saved = jax.eval_shape(lambda arrays: jax.vjp(lambda a: function(**a), arrays)[1], arrays)
    assert sorted(a.shape for a in jax.tree.leaves(saved)) == sorted(map(np.shape, arrays.values()))


def test_it_is_not_linear():
    x, kernel = normal(0, (3, 2)), normal(1, (2, 1, 2))
    with pytest.raises(TypeError, match="depthwise_conv is not linear"):
        jax.linear_transpose(lambda x: jd.depthwise_conv(x, kernel, activation="relu"), x)(x)


@pytest.mark.thorough
def test_float64_goes_through_xla():
    case = causal((2, 5, 2), 3, dtype="float64")
    with jax.enable_x64(True):
        case.check("xla")


def test_only_a_short_plain_1d_window_gets_one_backward_kernel():
    for case in (*SMALL.values(), *LARGE.values(), Activated((2, 9, 2), (3,), 1, (2,))):
        assert (
            isinstance(selected(case.function(None), case.arrays()).backward, ThroughActivation)
            == case.fused
        )


@pytest.mark.thorough
@cases({"fused": causal((2, 5, 2), 3), "strided": Activated((2, 5, 2), (3,), 1, (2,))})
def test_the_bias_under_transformations(case, kernels):
    """The conformance tests have no bias."""

    def program(implementation, arrays):
        def function(bias, x=arrays["x"]):
            return case.function(implementation)(x, arrays["kernel"], bias)

        bias, step = arrays["bias"], gradients(function)
        return {
            "vmap": jax.vmap(step)(jnp.stack([bias, -bias])),
            "per example": jax.vmap(lambda x: gradients(lambda b: function(b, x))(bias))(
                arrays["x"]
            ),
            "jacfwd": jax.jacfwd(function)(bias),
            "second": jax.jacrev(lambda bias: step(bias)[1])(bias),
        }

    assert_close(
        *(jax.jit(program, static_argnums=0)(i, case.arrays()) for i in (kernels, "xla")), 2e-5
    )


@pytest.mark.thorough
@pytest.mark.skipif(ON_GPU, reason="runs in the suite without a GPU")
@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_the_bias_gradient_sums_over_a_sharded_batch(mode, implementation, monkeypatch):
    monkeypatch.setattr(lowering, "has_kernels", lambda platform: True)
    monkeypatch.setattr(Launch, "on_batch", unpartitionable)
    case = causal((4, 5, 4), 3)
    arrays, cotangent = case.arrays(), normal(3, case.x)
    kind = jax.sharding.AxisType.Auto if mode == "automatic" else jax.sharding.AxisType.Explicit
    mesh, specs = jax.make_mesh((4,), ("data",), (kind,)), (jax.P("data"), jax.P(), jax.P())
    function = case.function(implementation)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(mesh):
        placed = dict(zip(arrays, map(jax.device_put, arrays.values(), specs), strict=True))
        both = with_gradients(lambda x, kernel, bias: function(x, kernel, bias))
        got = both(placed, jax.device_put(cotangent, specs[0]))
    assert_close(got, case.oracle()(arrays, cotangent), 1e-5)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:jaxdeform is using XLA")
def test_both_passes_export_at_symbolic_sizes():
    kernel, bias = normal(1, (3, 3, 1, 4)), normal(2, (4,))
    assert_works_for_any_image(
        gradients(lambda x: jd.depthwise_conv(x, kernel, bias, activation="silu"))
    )


def test_the_layers_are_a_grouped_conv_and_then_the_activation():
    x, params = normal(0, (2, 6, 3)), {"kernel": normal(1, (4, 1, 3)), "bias": normal(2, (3,))}
    options = {"kernel_size": (4,), "padding": "CAUSAL"}

    @jax.jit
    def outputs(x, params):
        linen = jd.linen.DepthwiseConv(**options, activation="silu")
        twin = nnx.eval_shape(
            lambda: jd.nnx.DepthwiseConv(3, **options, activation="silu", rngs=nnx.Rngs(0))
        )
        nnx.update(twin, params)
        z = nn.Conv(3, feature_group_count=3, **options).apply({"params": params}, x)
        return [linen.apply({"params": params}, x), twin(x)], [nn.silu(z)] * 2

    assert_close(*outputs(x, params), 1e-5)


@needs_gpu
@cases(LARGE)
def test_large_shapes_match_float64_and_repeat_exactly(case, kernels):
    check_large(case.function(None), case.arrays(), kernels, case.route)
