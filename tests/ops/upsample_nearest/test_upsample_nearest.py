import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxdeform as jd
from jaxdeform._shapes.indexing import scale_index
from tests.support import reference
from tests.support.harness import (
    bf16,
    check,
    check_large,
    f16,
    f32,
    needs_gpu,
    normal,
    torch_oracle,
    with_gradients,
)
from tests.support.routes import (
    BOXES,
    on,
)


@pytest.fixture
def upsample(implementation):
    return functools.partial(jd.upsample_nearest, implementation=implementation)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "size"),
    [
        ((2, 3, 5, 16), bf16, {"factor": 2}, (6, 10)),
        ((2, 7, 3), f16, {"factor": (5,)}, (35,)),
        ((1, 2, 3, 2, 6), f32, {"factor": (1, 2, 3)}, (2, 6, 6)),
        ((2, 14, 9, 4), f32, {"size": (46, 4)}, (46, 4)),
    ],
)
def test_matches_the_loop(shape, dtype, options, size, upsample, implementation):
    function, x = functools.partial(upsample, **options), normal(0, shape, dtype)
    y, _ = check(function, reference.upsample, {"x": x}, route=on(implementation, BOXES))()
    assert y.shape == (shape[0], *size, shape[-1])


@hypothesis.given(
    axes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9)), min_size=1, max_size=3)
)
def test_any_size_matches_the_loop(axes, upsample):
    image, size = zip(*axes, strict=True)
    check(
        functools.partial(upsample, size=size), reference.upsample, {"x": normal(0, (2, *image, 3))}
    )


def test_matches_torch(upsample):
    functional = pytest.importorskip("torch.nn.functional")

    def torch(x):
        return functional.interpolate(x.permute(0, 3, 1, 2), (5, 8)).permute(0, 2, 3, 1)

    arrays = {"x": normal(0, (2, 3, 4, 5))}
    check(functools.partial(upsample, size=(5, 8)), torch_oracle(torch), arrays)


def test_a_bfloat16_gradient_is_summed_in_float32(upsample):
    both = with_gradients(functools.partial(upsample, factor=30))
    _, gradients = both({"x": jnp.ones((1, 1, 1), bf16)}, jnp.ones((30, 30, 1), bf16))
    assert gradients["x"].item() == 900


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool", "float8_e4m3fn"])
def test_labels_keep_their_dtype(dtype):
    x = np.array([[1], [0], [1]], jnp.dtype(dtype))
    assert_array_equal(jd.upsample_nearest(x, size=(5,)), x[[0, 0, 1, 1, 2]], strict=True)


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "size"),
    [((3, 25, 42, 256), (50, 84)), ((3, 13, 21, 7), (25, 42)), ((1, 48_001, 2), (96_001,))],
)
def test_large_shapes_match_float64_and_repeat_exactly(shape, size, kernels):
    function = functools.partial(jd.upsample_nearest, size=size)
    check_large(function, {"x": normal(0, shape, bf16)}, kernels, BOXES)


@hypothesis.settings(max_examples=6)
@hypothesis.given(*[st.integers(2**16, 2**31 - 1)] * 2)
def test_indices_are_exact_where_their_products_overflow(length, out):
    index = np.append(np.random.default_rng(0).integers(0, out, 99), [0, out])
    got = jax.jit(scale_index, static_argnums=(1, 2))(index.astype(np.int32), length, out)
    assert_array_equal(got, index * length // out)


def test_a_long_axis_is_traced_without_a_table():
    function = functools.partial(jd.upsample_nearest, size=(2**29 + 1,))
    assert len(jax.jit(function).lower(jnp.ones((2, 1))).as_text()) < 100_000
