"""The forms that XLA runs on large inputs, here on small ones: chunks, steps and shifts.

The oracle is the plain definition, which the other tests hold to loops and to torch.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES
from jaxdeform._runtime import queries
from jaxdeform._runtime.op import AsIfLarge
from tests.conformance import gradients, name_of
from tests.conformance.test_sharding import assert_stays_sharded
from tests.conformance.test_transformations import first_order_programs
from tests.support.harness import (
    LIMITS,
    ON_GPU,
    assert_close,
    bf16,
    cases,
    cotangent_for,
    f16,
    normal,
    thorough,
    with_gradients,
    xla_oracle,
)

pytestmark = pytest.mark.skipif(ON_GPU, reason="runs in the suite without a GPU")

SAMPLING = [
    "deform_conv",
    "deform_im2col",
    "deform_aggregate",
    "deform_attention",
    "grid_sample",
    "warp",
]
BY_NAME = {name_of(example): example for example in EXAMPLES}
OTHER_LOOPS = "roi_align", "depthwise_conv"
# The sampling ops share one loop. These have parameters, weights and neither.
with_each_loop = pytest.mark.parametrize(
    "name", ["deform_conv", "deform_attention", "warp", *OTHER_LOOPS]
)


def assert_same_as_plain(program, function, *arrays, **form):
    """Of `program(function)`, where `function` takes an `implementation`."""
    plain, large = (
        jax.jit(program(functools.partial(function, implementation=implementation)))
        for implementation in ("xla", AsIfLarge(**form))
    )
    traced = large.trace(*arrays)
    assert "platform_index" in str(traced.jaxpr)
    assert_close(traced.lower().compile()(*arrays), plain(*arrays), 2e-5)


def test_a_large_call_on_a_cpu_is_the_same_as_its_small_parts():
    """It has chunks and shifts as it stands, and a prime number of queries."""

    def layer(arrays):
        x = jd.deform_conv(arrays["x"], arrays["offset"], normal(2, (3, 32, 32), scale=0.1))
        return jd.depthwise_conv(x, normal(3, (9, 1, 32), scale=0.3))

    arrays = {"x": normal(0, (32, 251, 32)), "offset": normal(1, (32, 251, 6))}
    whole = jax.jit(gradients(layer)).lower(arrays)
    assert "while" in whole.as_text() and "convolution" not in whole.as_text()
    first = {name: array[:1] for name, array in arrays.items()}
    part = jax.jit(gradients(layer)).lower(first)
    assert "while" not in part.as_text() and "convolution" in part.as_text()
    got = jax.tree.map(lambda g: g[:1], whole.compile()(arrays)[1])
    assert_close(got, part.compile()(first)[1], 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("name", SAMPLING)
def test_chunks_with_a_short_last_one(name, on_cpu):
    size = {"grid_sample": 3, "warp": 5}.get(name, 2)
    arrays = BY_NAME[name].arrays((2, 3))
    assert_same_as_plain(gradients, BY_NAME[name], arrays, queries=size, on_cpu=on_cpu)


@pytest.mark.thorough
@pytest.mark.parametrize("shared", ["x", "flow"])
def test_chunks_of_a_bicubic_warp_with_a_fill_and_a_shared_array(shared):
    arrays = BY_NAME["warp"].arrays((2,)) | {shared: BY_NAME["warp"].arrays((1,))[shared]}

    def function(arrays, implementation):
        return jd.warp(**arrays, mode="bicubic", fill_value=2, implementation=implementation)

    assert_same_as_plain(gradients, function, arrays, queries=5)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection", "wrap"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_cpu_gives_the_same_values_with_no_derivative(mode, padding_mode):
    x, flow = normal(0, (2, 5, 6, 3)), normal(1, (2, 5, 6, 2), scale=4)
    x[0, 0, 0], flow[1, 0, :4, 0] = np.inf, [np.nan, np.inf, -1e20, 3e9]
    options = {"mode": mode, "padding_mode": padding_mode, "fill_value": padding_mode == "zeros"}
    warp = functools.partial(jd.warp, x, flow, **options)
    np.testing.assert_allclose(warp(), warp(implementation="xla"), atol=1e-5)


@pytest.fixture
def little_scratch(monkeypatch, retrace):
    for bound in "_CPU_VALUES_SCRATCH", "_CPU_SCRATCH":
        monkeypatch.setattr(queries, bound, 1100)


@pytest.mark.parametrize("kind", [AxisType.Auto, thorough(AxisType.Explicit)])
def test_chunks_with_no_derivative_leave_a_batch_sharded(kind, little_scratch):
    arrays, warp = [normal(0, (4, 7, 9, 2))] * 2, functools.partial(jd.warp, mode="bicubic")
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), jax.P("data"))
    sharded = jax.device_put(arrays, sharding)
    program = jax.jit(warp).lower(*sharded).compile()
    assert "while" in program.as_text() and "all-gather" not in program.as_text()
    assert_close(program(*sharded), warp(*arrays, implementation="xla"), 1e-5)


@pytest.mark.parametrize("image", [(7, 9), (1, 59)])  # whose chunks divide it, or overlap
def test_a_cpu_takes_chunks_with_no_derivative_too(image, little_scratch):
    arrays = normal(0, (1, *image, 2), bf16), normal(1, (3, *image, 2))
    warp = functools.partial(jd.warp, mode="bicubic")
    assert "while" in jax.jit(warp).lower(*arrays).as_text()
    assert_close(warp(*arrays), warp(*arrays, implementation="xla"), 1e-3)


@pytest.mark.thorough
@with_each_loop
def test_transformations(name):
    programs, inputs = zip(*first_order_programs(BY_NAME[name]).values(), strict=True)

    def program(function):
        return lambda inputs: [p(function)(a) for p, a in zip(programs, inputs, strict=True)]

    assert_same_as_plain(program, BY_NAME[name], inputs)


@pytest.mark.thorough
@with_each_loop
def test_tangents_transposes_and_second_derivatives(name):
    tangents = BY_NAME[name].arrays((2,), seed=1)
    image = next(iter(tangents))

    def derivatives(function, arrays):
        y, tangent = jax.jvp(function, (arrays,), (tangents,))
        back = jax.linear_transpose(lambda x: function(arrays | {image: x}), arrays[image])(y)
        return tangent, back, jax.jvp(gradients(function), (arrays,), (tangents,))[1]

    program = functools.partial(functools.partial, derivatives)
    assert_same_as_plain(program, BY_NAME[name], BY_NAME[name].arrays((2,)))


@pytest.mark.thorough
@with_each_loop
@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(name, mode):
    assert_stays_sharded(BY_NAME[name], mode, AsIfLarge())


@pytest.mark.thorough
@with_each_loop
def test_a_program_for_any_platform(name):
    example, arrays = BY_NAME[name], BY_NAME[name].arrays((2,))
    large = gradients(functools.partial(example, implementation=AsIfLarge()))
    exported = export.export(jax.jit(large), platforms=["cpu", "tpu"])(arrays)
    assert_close(exported.call(arrays), jax.jit(gradients(example))(arrays), 2e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product([*SAMPLING, *OTHER_LOOPS], [bf16, "float64"]),
        *itertools.product(["deform_conv", "depthwise_conv"], [f16]),
    ],
)
def test_accuracy(name, dtype):
    example = BY_NAME[name]
    function = functools.partial(example.op, **example.options)
    with jax.enable_x64(dtype == "float64"):
        arrays = example.arrays((8,), jnp.dtype(dtype))
        cotangent = cotangent_for(function, arrays)
        large = functools.partial(function, implementation=AsIfLarge())
        got = with_gradients(large)(arrays, cotangent)
    assert {array.dtype.name for array in jax.tree.leaves(got)} == {dtype}
    wide = jax.tree.map(lambda a: np.asarray(a, np.float64), (arrays, cotangent))
    assert_close(got, xla_oracle(function)(*wide), LIMITS[dtype])


@pytest.mark.thorough
@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_chunks_of_a_16_bit_gradient_are_summed_in_float32(on_cpu):
    def total(x, kernel):
        offset = -jnp.arange(900.0)[:, None]  # all to the first pixel
        y = jd.deform_conv(x, offset, kernel, implementation=AsIfLarge(1, on_cpu))
        return y.astype(jnp.float32).sum()

    dx, dkernel = jax.grad(total, (0, 1))(jnp.ones((900, 1), bf16), jnp.ones((1, 1, 1), bf16))
    assert dx[0, 0] == dkernel[0, 0, 0] == 900


@pytest.mark.thorough
@pytest.mark.parametrize("on_cpu", [True, False])
def test_what_fills_the_last_chunk_reads_no_other_pixel(on_cpu):
    x = jnp.array([jnp.inf, 2, 3, jnp.inf])[:, None]
    offset = 1 - jnp.arange(4.0)[:, None]  # all to the second pixel
    conv = functools.partial(jd.deform_conv, x, offset, implementation=AsIfLarge(3, on_cpu))
    dkernel = jax.grad(lambda kernel: conv(kernel).sum())(jnp.ones((1, 1, 1)))
    assert dkernel == 8


SPREAD = {"strides": (2, 3), "kernel_dilation": (4, 7)}
# The image, the kernel's window, its multiplier, and options.
WINDOWS = {
    "strides and dilation": ((11, 9), (3, 2), 2, {"strides": (2, 3), "kernel_dilation": (2, 1)}),
    "negative padding": ((9, 8), (2, 3), 1, {"padding": ((-1, 2), (3, -2)), "strides": 2}),
    "taps wholly outside": ((2, 3), (3, 2), 1, {"padding": ((9, 0), (1, 9))} | SPREAD),
    "blocks of rows": ((12, 10), (13, 11), 1, {}),
    "long rows": ((3, 67), (2, 67), 1, {"kernel_dilation": (1, 2)}),
    "vectors of channels": ((18, 17), (17, 19), 8, {}),
    "vectors under a stride": ((600,), (515,), 8, {"strides": 2}),
    "1-D": ((131,), (4,), 3, {"padding": "CAUSAL"}),
    "3-D": ((5, 9, 9), (2, 9, 8), 1, {"padding": "CIRCULAR"}),
}


@pytest.mark.thorough
@cases(WINDOWS)
def test_shifts(case):
    image, window, multiplier, options = case
    arrays = {"x": normal(0, (2, *image, 3)), "kernel": normal(1, (*window, 1, 3 * multiplier))}
    function = functools.partial(jd.depthwise_conv, **options)
    assert_same_as_plain(with_gradients, function, arrays, cotangent_for(function, arrays))


@pytest.mark.parametrize("op", [thorough("deform_conv"), "depthwise_conv"])
def test_a_program_does_not_grow_with_its_window(op):
    def lines(size):
        shapes = {"x": (2, 56, 56, 32), "kernel": (size, size, 1, 32)}
        if op == "deform_conv":
            shapes["offset"] = 2, 56, 56, 2 * size**2
        arrays = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        forward = jax.jit(getattr(jd, op)).lower(**arrays)
        return forward.as_text().count("\n")

    assert lines(31) < 2.5 * lines(7)  # it has 20 times the taps
