"""The test body that every op and implementation shares."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.routes import kernel_names

ON_GPU = jax.default_backend() == "gpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

f32, bf16, f16 = "float32", "bfloat16", "float16"
LIMITS = {"float64": 1e-12, f32: 1e-5, f16: 1e-3, bf16: 1e-2}


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def thorough(*values):
    """A test's parameters, for `make test-all` alone."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def normal(seed, shape, dtype=f32, scale=1.0):
    values = scale * np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values.astype(jnp.dtype(dtype))


def off_the_grid(shape, sizes, margin):
    """Positions in and around an image, clear of the wholes and halves where rounding decides."""
    random = np.random.default_rng(1)
    halves = random.integers(-2 * margin, 2 * (sizes + margin), shape)
    return (halves + random.uniform(0.05, 0.95, shape)) / 2


def wide(tree):
    return jax.tree.map(lambda a: np.asarray(a).astype(np.float64), tree)


def error(got, want):
    got, want = wide(got), wide(want)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


def assert_close(got, want, limit):
    errors = jax.tree.map(error, got, want)
    assert all(e <= limit for e in jax.tree.leaves(errors)), errors


def with_gradients(function):
    """`function(**arrays)` as a function of `(arrays, cotangent)` that returns both passes."""

    def both(arrays, cotangent):
        out, pullback = jax.vjp(lambda arrays: function(**arrays), arrays)
        return out, pullback(cotangent)[0]

    return jax.jit(both)


def cotangent_for(function, arrays):
    out = jax.eval_shape(function, **arrays)
    return jax.tree.map(lambda a: normal(99, a.shape, a.dtype), out)


def check(function, oracle, arrays, limit=None, route=None):
    """Holds the output and every gradient to `oracle(arrays, cotangent)`, which gets float64.

    `route` is the set of kernels that the two passes must run.
    """
    cotangent = cotangent_for(function, arrays)
    lowered = with_gradients(function).lower(arrays, cotangent)
    assert route is None or set(kernel_names(lowered.as_text())) == route
    both = functools.partial(lowered.compile(), arrays, cotangent)
    out, gradients = both()
    assert all(gradients[name].dtype == array.dtype for name, array in arrays.items())
    limit = limit or max(LIMITS[array.dtype.name] for array in arrays.values())
    assert_close((out, gradients), oracle(wide(arrays), wide(cotangent)), limit)
    return both


def check_large(function, arrays, kernels, route, limit=None):
    """For a GPU: the kernels match XLA in float64, and give the same bits on every run."""
    on_kernels = functools.partial(function, implementation=kernels)
    both = check(on_kernels, xla_oracle(function), arrays, limit, route)
    first = both()
    for _ in range(3):
        jax.tree.map(np.testing.assert_array_equal, both(), first)


def xla_oracle(function):
    """The XLA definition in float64, for shapes that a Python loop would take too long over."""

    def oracle(arrays, cotangent):
        with jax.enable_x64(True):
            both = with_gradients(lambda **arrays: function(**arrays, implementation="xla"))
            return wide(both(arrays, cotangent))

    return oracle


def torch_oracle(function):
    torch = pytest.importorskip("torch")

    def oracle(arrays, cotangent):
        tensors = {name: torch.tensor(a, requires_grad=True) for name, a in arrays.items()}
        out = function(**tensors)
        torch.autograd.backward(out, jax.tree.map(torch.tensor, cotangent))
        gradients = {name: tensor.grad for name, tensor in tensors.items()}
        return jax.tree.map(lambda t: t.detach().numpy(), (out, gradients))

    return oracle


def lowered_for_cuda(function, *args):
    """The program's text for the GPU at hand or, without one, for an H100."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def lowered_for_cpu(function, *args):
    """A text to compare with another. JAX numbers a GPU's kernels, so no two of those are equal."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).as_text()


def kernels_in(function, *args):
    """The names of the Mosaic kernels in the program lowered for CUDA."""
    return kernel_names(lowered_for_cuda(function, *args))
