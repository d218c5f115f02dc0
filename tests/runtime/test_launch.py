"""Which implementation runs, and how it behaves under JAX's transformations."""

import functools
import gc
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES
from jaxdeform._runtime import lowering
from jaxdeform._runtime.chunks import in_chunks
from jaxdeform._runtime.device import V100
from jaxdeform._runtime.op import Kernels
from tests.conformance import ON_XLA_ALONE, name_of
from tests.support.geometry import Conv
from tests.support.harness import (
    bf16,
    check,
    f32,
    kernels_in,
    lowered_for_cpu,
    lowered_for_cuda,
    needs_gpu,
)
from tests.support.routes import (
    COLUMNS,
    SCATTER,
    forcing,
)

TINY = Conv((2, 5, 2), (2,), 3)


def loss(function):
    return lambda *args, **kwargs: jnp.sum(jnp.sin(function(*args, **kwargs).astype(f32)))


def positional(implementation):
    conv = TINY.function(implementation)
    return lambda x, offset, kernel, mask: conv(x, offset, kernel, mask=mask)


def gradients(function):
    return jax.grad(loss(function), (0, 1, 2, 3))


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(0, sorted(SCATTER)), (1, ["gather_gradients"]), (2, ["gather_columns"])],
)
def test_only_wanted_gradients_are_launched(wanted, expected):
    gradient = jax.grad(lambda *args: positional(None)(*args).sum(), wanted)
    assert kernels_in(gradient, *TINY.arrays().values()) == expected


def test_an_old_card_refuses_the_kernels():
    with pytest.raises(ValueError, match=r"deform_conv got .*not 7\.0"):
        kernels_in(positional(Kernels(V100)), *TINY.arrays().values())


def test_a_gpu_takes_xla_with_one_warning_where_the_kernels_cannot_run(retrace):
    lowering._warn_once.cache_clear()
    arrays = Conv((2, 5, 2), (2,), dtype="float64").arrays()
    with jax.enable_x64(True), pytest.warns(RuntimeWarning, match="not float64") as caught:
        assert kernels_in(gradients(positional(None)), *arrays.values()) == []
    assert len(caught) == 1


def test_a_cpu_takes_xla_in_silence_unless_kernels_are_required(retrace):
    def lower(implementation):
        traced = jax.jit(positional(implementation)).trace(*TINY.arrays().values())
        return traced.lower(lowering_platforms=("cpu",))

    with warnings.catch_warnings(action="error"):
        assert "mosaic_gpu" not in lower(None).as_text()
    with pytest.raises(ValueError, match="need an NVIDIA GPU, and this program is for cpu"):
        lower("pallas")


def test_the_kernels_refuse_float64():
    arrays = Conv((2, 5, 2), (2,), dtype="float64").arrays()
    with jax.enable_x64(True), pytest.raises(ValueError, match="not float64"):
        kernels_in(positional("pallas"), *arrays.values())


def test_the_default_implementation_is_right_wherever_it_runs():
    check(TINY.function(None), TINY.oracle(), TINY.arrays())


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_only_the_inputs_are_saved(implementation, capsys):
    print_saved_residuals(positional(implementation), *TINY.arrays().values())
    saved = sorted(line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert saved == sorted(jax.typeof(a).str_short(True) for a in TINY.arrays().values())


def test_the_precision_in_force_at_tracing_is_used():
    with jax.default_matmul_precision("float32"):
        traced = jax.jit(positional(None)).trace(*TINY.arrays().values())
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" in traced.lower().as_text()


def test_without_jit_and_with_strict_promotion():
    x, grid = jnp.ones((2, 2, 1), bf16), jnp.zeros((1, 1, 2))
    with jax.disable_jit(), jax.numpy_dtype_promotion("strict"):
        y, pullback = jax.vjp(lambda x: jd.grid_sample(x, grid), x)
        assert pullback(np.ones(y.shape, y.dtype))[0].ravel().tolist() == [0.25] * 4


@pytest.mark.parametrize("example", [*EXAMPLES, *ON_XLA_ALONE], ids=name_of)
def test_every_op_takes_strict_promotion(example):
    with jax.numpy_dtype_promotion("strict"):
        assert "bf16" in lowered_for_cpu(
            functools.partial(example), example.arrays((2,), "bfloat16")
        )


def test_a_batch_too_large_to_index_goes_in_chunks(kernels, batches):
    case = Conv((5, 5, 2), (2,))
    function = case.function(forcing(None, max_elements=45))
    check(function, case.oracle(), case.arrays(), route=COLUMNS | SCATTER)
    assert batches == {2, 1}


@pytest.mark.parametrize(("length", "copied"), [(64, False), (48, True)])
def test_chunks_are_copied_only_if_they_may_start_off_alignment(length, copied):
    def doubled(x):
        return in_chunks(lambda _, chunk: (2 * chunk, None), x, 0, 4)[0]

    x = jnp.arange(7.0 * length).reshape(7, length)
    np.testing.assert_array_equal(doubled(x), 2 * x)
    assert ("optimization_barrier" in str(jax.make_jaxpr(doubled)(x))) == copied


def test_no_barrier_ties_results_together():
    """From JAX 0.12, XLA would log a warning about it whenever it compiles a backward pass."""
    text = lowered_for_cuda(gradients(positional("pallas")), *TINY.arrays().values())
    barriers = re.findall(r"stablehlo\.optimization_barrier (.*?) :", text)
    assert barriers and not any("," in operands for operands in barriers)


def test_an_example_too_large_to_index_is_refused():
    x = jax.ShapeDtypeStruct((2**15, 2**15, 2), bf16)
    im2col = functools.partial(jd.deform_im2col, kernel_size=(1, 1))
    with pytest.raises(ValueError, match=r"the kernels count to 2\*\*31"):
        kernels_in(im2col, x, x)


@pytest.mark.parametrize("enabled", [True, False])
def test_lowering_leaves_the_garbage_collector_as_it_was(enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    assert kernels_in(positional(None), *TINY.arrays().values()) == ["gather_columns"]
    assert gc.isenabled() == enabled

    too_large = jax.ShapeDtypeStruct((2**15, 2**15, 2), bf16)
    with pytest.raises(ValueError, match="the kernels count to"):
        kernels_in(functools.partial(jd.deform_im2col, kernel_size=(1, 1)), too_large, too_large)
    assert gc.isenabled() == enabled


@needs_gpu
def test_a_batch_past_2_31_elements():
    """Image `i` holds `i % 251`, so a wrapped index would show."""
    levels = (jnp.arange(2**14 + 7) % 251).astype(bf16)[:, None, None, None]

    @jax.jit
    def mistakes(levels):
        x = jnp.broadcast_to(levels, (len(levels), 32, 32, 128))
        conv = functools.partial(jd.depthwise_conv, kernel=jnp.ones((1, 1, 1, 128), bf16))
        y, pullback = jax.vjp(functools.partial(conv, implementation="pallas"), x)
        return (y != levels).any() | (pullback(y)[0] != levels).any()

    assert not mistakes(levels)
