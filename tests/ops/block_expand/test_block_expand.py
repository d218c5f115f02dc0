import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxdeform as jd
from jaxdeform._ops.block_expand.reference import expand
from jaxdeform._runtime.device import H100
from jaxdeform._runtime.op import AsIfLarge
from jaxdeform._runtime.selections import configs
from jaxdeform._shapes.window import Window
from tests.support import reference
from tests.support.geometry import Conv, windows
from tests.support.harness import (
    assert_close,
    bf16,
    cases,
    check,
    check_large,
    f16,
    f32,
    lowered_for_cuda,
    needs_gpu,
    normal,
    torch_oracle,
    wide,
    with_gradients,
)
from tests.support.routes import (
    BLOCKS,
    on,
)

orders = pytest.mark.parametrize("order", ["channel", "tap"])
NO_PADDING = ((0, 0), (0, 0))

SMALL = {
    "overlapping": Conv((2, 9, 6, 8), (3, 3), dtype=bf16),
    "patches": Conv((2, 9, 8, 3), (4, 4), strides=(4, 4), padding=NO_PADDING, dtype=f16),
    "long": Conv((1, 50, 2), (70,), strides=(9,)),
    "1-d": Conv((3, 21, 6), (5,), strides=(2,), dilation=(2,)),
}

LARGE = {
    "overlapping": Conv((3, 25, 42, 64), (3, 3), dtype=bf16),
    "patches": Conv((5, 223, 225, 3), (16, 16), strides=(16, 16), padding=NO_PADDING, dtype=f16),
    "3-d": Conv((2, 9, 17, 19, 5), (2, 3, 3), strides=(1, 2, 1), dilation=(2, 1, 2)),
}


def options(case, **more):
    return case.options | more


def check_loop(case, order, implementation, ceil_mode=True):
    more = {"order": order, "ceil_mode": ceil_mode, "implementation": implementation}
    function = functools.partial(jd.block_expand, block=case.size, **options(case, **more))
    oracle = functools.partial(reference.expand, size=case.size, order=order, **case.geometry)
    arrays = {"x": normal(0, case.x, case.dtype)}
    y, _ = check(function, oracle, arrays, route=on(implementation, BLOCKS))()
    return y.shape[1:-1]


@orders
@cases(SMALL)
def test_matches_the_loop(case, order, implementation):
    check_loop(case, order, implementation)


@hypothesis.given(
    window=windows(), channels=st.integers(1, 8), order=st.sampled_from(["channel", "tap"])
)
def test_any_geometry_matches_the_loop(window, channels, order, implementation):
    image, size, *geometry = window
    case = Conv((2, *image, channels), size, 0, *geometry)
    assert check_loop(case, order, implementation, ceil_mode=False) == case.out


@pytest.mark.parametrize(
    ("block", "stride", "ceil_mode", "rows"),
    [
        (2, 2, True, [[1, 2], [3, 4], [5, 0]]),
        (2, 2, False, [[1, 2], [3, 4]]),
        (1, 3, True, [[1], [4], [0]]),
        (7, 3, True, [[1, 2, 3, 4, 5, 0, 0]]),
    ],
)
def test_worked_values(block, stride, ceil_mode, rows, implementation):
    x = jnp.arange(1.0, 6.0)[:, None]
    more = {"strides": stride, "ceil_mode": ceil_mode, "implementation": implementation}
    assert jd.block_expand(x, (block,), **more).tolist() == rows


def test_strided_windows_feed_a_matrix_product():
    x, matrix = normal(0, (2, 5, 6, 8), bf16), normal(1, (8, 16), bf16)
    got = jax.jit(lambda x: jd.block_expand(x, (1, 1), strides=2, ceil_mode=False) @ matrix)(x)
    assert_close(got, wide(x)[:, ::2, ::2] @ wide(matrix), 1e-2)


def test_same_padding_fixes_the_size_in_ceil_mode_too():
    assert jd.block_expand(jnp.ones((8, 8, 1)), (1, 1), strides=2, padding="SAME").shape == (
        4,
        4,
        1,
    )


def test_an_infinity_is_copied_and_not_multiplied(implementation):
    x = jnp.array([[1], [jnp.inf], [3]], f32)
    function = functools.partial(jd.block_expand, block=(2,), implementation=implementation)
    y, gradients = with_gradients(function)({"x": x}, jnp.array([[jnp.inf, 1], [2, 3]], f32))
    assert_array_equal(y, [[1, np.inf], [np.inf, 3]])
    assert_array_equal(gradients["x"], [[np.inf], [3], [3]])


def test_matches_torch_unfold_and_fold(implementation):
    functional = pytest.importorskip("torch.nn.functional")
    geometry = (3, 2), (1, 2), (1, 0), (2, 1)  # size, dilation, padding, strides
    more = {"block": (3, 2), "kernel_dilation": (1, 2), "padding": (1, 0), "strides": (2, 1)}
    more |= {"ceil_mode": False, "implementation": implementation}

    def unfold(x):
        return functional.unfold(x.permute(0, 3, 1, 2), *geometry).mT.reshape(2, 4, 5, 18)

    def fold(blocks):
        return functional.fold(blocks.flatten(1, 2).mT, (8, 7), *geometry).permute(0, 2, 3, 1)

    expand = functools.partial(jd.block_expand, **more)
    check(expand, torch_oracle(unfold), {"x": normal(0, (2, 8, 7, 3))})
    shrink = functools.partial(jd.block_shrink, size=(8, 7), **more)
    check(shrink, torch_oracle(fold), {"blocks": normal(0, (2, 4, 5, 18))})


@orders
def test_shrink_is_the_transpose_of_expand(order, implementation):
    case = Conv((2, 6, 7, 4), (3, 2), strides=(2, 2))
    more = options(case, order=order, implementation=implementation)

    def oracle(arrays, cotangent):
        geometry = {"size": case.size, "order": order, **case.geometry}
        rows, gradients = reference.expand({"x": cotangent}, arrays["blocks"], **geometry)
        return gradients["x"], {"blocks": rows}

    shrink = functools.partial(jd.block_shrink, size=(6, 7), block=case.size, **more)
    check(shrink, oracle, {"blocks": normal(0, (2, 4, 4, 24))})


@pytest.mark.parametrize(
    ("batch", "starts"), [((), [0, 6]), ((2, 2), [0, 6, 12, 18, 24]), ((0,), [0])]
)
def test_the_sequence_form(batch, starts):
    x = normal(0, (*batch, 3, 5, 2))
    rows, got_starts, dims = jd.block_sequence(x, (2, 2), strides=2)
    assert_array_equal(rows, jd.block_expand(x, (2, 2), strides=2).reshape(starts[-1], 8))
    assert (got_starts.tolist(), dims.tolist()) == (starts, [[2, 3]] * (len(starts) - 1))


def test_integers_are_exact():
    x = np.array([[2**24 + 1], [1], [2**30 - 1]], "int32")
    rows = jd.block_expand(x, (2,), implementation="xla")
    assert_array_equal(rows, x[[[0, 1], [1, 2]], 0], strict=True)
    image = jd.block_shrink(rows, (3,), (2,), implementation="xla")
    assert_array_equal(image, x * np.array([[1], [2], [1]], "int32"), strict=True)


@needs_gpu
@orders
@cases(LARGE)
def test_large_shapes_match_float64_and_repeat_exactly(case, order, kernels):
    function = functools.partial(jd.block_expand, **options(case, block=case.size, order=order))
    check_large(function, {"x": normal(0, case.x, case.dtype)}, kernels, BLOCKS)


@pytest.mark.parametrize(
    ("block", "strides", "overlap"), [((3, 3), 1, True), ((2, 2), 2, False), ((8, 1), 1, False)]
)
def test_the_default_takes_the_kernels_only_where_windows_overlap(block, strides, overlap):
    function = functools.partial(jd.block_expand, block=block, strides=strides)
    assert bool(configs(H100, function, normal(0, (2, 8, 8, 4)))) == overlap


@pytest.mark.parametrize(
    ("image", "block", "options"),
    [
        ((8, 5), (8, 1), {}),
        ((9, 11), (2, 2), {"strides": 2, "padding": 1}),
        ((11,), (2,), {"strides": 5, "kernel_dilation": 3}),
    ],
)
def test_an_accelerator_s_gather_gives_what_the_definition_does(image, block, options):
    function = functools.partial(jd.block_expand, block=block, **options)
    arrays = {"x": normal(0, (2, *image, 32))}
    gather = functools.partial(function, implementation=AsIfLarge(on_cpu=False))
    assert "stablehlo.gather" in lowered_for_cuda(function, arrays["x"])
    window = Window.of(
        image,
        block,
        options.get("strides"),
        options.get("padding", 0),
        options.get("kernel_dilation"),
        True,
    )
    definition = with_gradients(lambda x: jax.vmap(functools.partial(expand, window, True))(x))
    check(gather, lambda *both: definition(*jax.tree.map(np.float32, both)), arrays)
