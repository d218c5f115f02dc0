"""Which implementation runs, and how it behaves under JAX's transformations."""

import functools
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals
from jax.extend import backend

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES
from jaxdeform._kernels import lanes
from jaxdeform._runtime import chunks as _pieces
from jaxdeform._runtime import launch as _launch
from tests.geometry import Conv
from tests.harness import (
    IMAGE_KERNELS,
    bf16,
    check,
    f16,
    f32,
    kernels_in,
    kernels_of_both_passes,
    lowered_for_cuda,
    needs_gpu,
)

TINY = Conv((2, 5, 2), (2,), 3)
GENERAL_ROUTE = ["gather_columns", "gather_gradients"]
HOPPER_SIZED = Conv((16, 32, 33, 64), (3, 3), 64, dtype=bf16)
on_hopper = pytest.mark.skipif(lanes.capability() != (9, 0), reason="is about Hopper's route")


def loss(function):
    return lambda *args, **kwargs: jnp.sum(jnp.sin(function(*args, **kwargs).astype(f32)))


def positional(implementation):
    conv = TINY.function(implementation)
    return lambda x, offset, kernel, mask: conv(x, offset, kernel, mask=mask)


def gradients(function):
    return jax.grad(loss(function), (0, 1, 2, 3))


@on_hopper
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (HOPPER_SIZED, ["fused_forward", "fused_backward", "sum_dots"]),
        (Conv((3, 25, 42, 3), (7, 7), dtype=f16), GENERAL_ROUTE),
        (Conv((1, 4, 5, 6, 56), (1, 2, 3), 7, groups=7, offset_groups=2), GENERAL_ROUTE),
        (Conv((2, 9, 8), (1,), mask=False, border="caffe"), GENERAL_ROUTE),
    ],
)
def test_both_passes_lower_to_mosaic_kernels(case, expected):
    found = kernels_of_both_passes(case.function("pallas"), case.arrays())
    assert found == sorted([*expected, *IMAGE_KERNELS])


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(0, IMAGE_KERNELS), (1, ["gather_gradients"]), (2, ["gather_columns"])],
)
def test_only_wanted_gradients_are_launched(wanted, expected):
    gradient = jax.grad(lambda *args: positional(None)(*args).sum(), wanted)
    assert kernels_in(gradient, *TINY.arrays().values()) == expected


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0)], ids=str)
def test_other_cards_get_no_hopper_instructions(capability, monkeypatch, retrace):
    if capability < lanes.OLDEST_GPU:
        pytest.skip("this JAX cannot compile for the card")
    monkeypatch.setattr(lanes, "capability", lambda: capability)
    card = types.SimpleNamespace(compute_capability="{}.{}".format(*capability), device_kind="GPU")
    monkeypatch.setattr(backend, "get_default_device", lambda: card)  # which Mosaic asks
    calls = [functools.partial(e, implementation="pallas") for e in EXAMPLES]
    calls.append(functools.partial(EXAMPLES[0], reproducible=False))
    inputs = [example.arrays((4099,), bf16) for example in (*EXAMPLES, EXAMPLES[0])]
    both = jax.value_and_grad(
        lambda inputs: sum(c(a).sum() for c, a in zip(calls, inputs, strict=True))
    )
    text = lowered_for_cuda(both, inputs)
    assert "ld.global.nc" in text and "red.relaxed.gpu.global.add" in text
    assert not re.search(r"wgmma|cp\.async\.bulk|stmatrix", text)
    assert ("global.add.v4" in text) == (capability >= (9, 0))


def test_an_old_card_takes_xla_with_one_warning(monkeypatch, retrace):
    monkeypatch.setattr(lanes, "capability", lambda: (7, 5))
    _launch._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="compute capability .*, not 7.5") as caught:
        assert kernels_in(gradients(positional(None)), *TINY.arrays().values()) == []
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"deform_conv got .*not 7\.5"):
        kernels_in(positional("pallas"), *TINY.arrays().values())


def test_a_cpu_takes_xla_in_silence_unless_kernels_are_required(retrace):
    def lower(implementation):
        traced = jax.jit(positional(implementation)).trace(*TINY.arrays().values())
        return traced.lower(lowering_platforms=("cpu",))

    with warnings.catch_warnings(action="error"):
        assert "mosaic" not in lower(None).as_text()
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


def test_a_batch_too_large_to_index_goes_in_pieces(kernels, monkeypatch, retrace):
    monkeypatch.setattr(_launch, "_MOST_ELEMENTS", 45)
    case = Conv((5, 5, 2), (2,))
    check(case.function("pallas"), case.oracle(), case.arrays())


@pytest.mark.parametrize(("length", "copied"), [(64, False), (48, True)])
def test_pieces_are_copied_only_if_they_may_start_off_alignment(length, copied):
    def doubled(x):
        return _pieces.in_pieces(lambda _, piece: (2 * piece, None), x, 0, 4)[0]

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
