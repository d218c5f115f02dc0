"""Which implementation runs, and how it behaves under JAX's transformations."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import print_saved_residuals
from jax.sharding import PartitionSpec as P

import jaxdeform as jd
from jaxdeform import _launch
from jaxdeform._kernels import lanes
from tests.geometry import Conv
from tests.harness import (
    IMAGE_KERNELS,
    assert_close,
    bf16,
    check,
    f16,
    f32,
    kernels_in,
    kernels_of_both_passes,
    normal,
)

TINY = Conv((2, 5, 2), (2,), 3)
HOPPER_SIZED = Conv((16, 32, 33, 64), (3, 3), 64, dtype=bf16)
on_hopper = pytest.mark.skipif(lanes.capability() != (9, 0), reason="is about Hopper's route")


def loss(function):
    return lambda *args, **kwargs: jnp.sum(jnp.sin(function(*args, **kwargs).astype(f32)))


def positional(implementation):
    conv = TINY.function(implementation)
    return lambda x, offset, kernel, mask: conv(x, offset, kernel, mask=mask)


def assert_same_as_xla(transform, *args):
    got, want = (jax.jit(transform(positional(i)))(*args) for i in ("pallas", "xla"))
    assert_close(got, want, 1e-5)


def gradients(function):
    return jax.grad(loss(function), (0, 1, 2, 3))


@on_hopper
@pytest.mark.parametrize(
    ("case", "forward"),
    [
        (HOPPER_SIZED, "fused_conv"),
        (Conv((3, 25, 42, 3), (7, 7), dtype=f16), "gather_columns"),
        (Conv((1, 4, 5, 6, 56), (1, 2, 3), 7, groups=7, offset_groups=2), "gather_columns"),
        (Conv((2, 9, 8), (1,), mask=False, border="caffe"), "gather_columns"),
    ],
)
def test_both_passes_lower_to_mosaic_kernels(case, forward):
    found = kernels_of_both_passes(case.function("pallas"), case.arrays())
    assert found == sorted([forward, "gather_gradients", *IMAGE_KERNELS])


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(0, IMAGE_KERNELS), (1, ["gather_gradients"]), (2, ["gather_columns"])],
)
def test_only_wanted_gradients_are_launched(wanted, expected):
    gradient = jax.grad(lambda *args: positional(None)(*args).sum(), wanted)
    assert kernels_in(gradient, *TINY.arrays().values()) == expected


def test_other_cards_take_the_general_route(monkeypatch, retrace):
    monkeypatch.setattr(lanes, "capability", lambda: (10, 0))
    function = HOPPER_SIZED.function(None)
    assert kernels_in(lambda a: function(**a), HOPPER_SIZED.arrays()) == ["gather_columns"]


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


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_number_of_batch_axes(batch, implementation):
    x, offset = normal(0, (*batch, 5, 2)), normal(1, (*batch, 5, 2))
    conv = functools.partial(TINY.function(implementation), kernel=TINY.arrays()["kernel"])
    flat = conv(x.reshape(-1, 5, 2), offset.reshape(-1, 5, 2))
    assert_close(conv(x, offset), flat.reshape(*batch, 5, 3), 1e-6)


@pytest.mark.parametrize("axes", [(0, 0, None, 0), (None, 2, None, None), (None, None, 1, None)])
def test_gradients_through_vmap(axes, kernels):
    arrays = [
        a if axis is None else jnp.stack([a, 0.5 - a, 2 * a], axis)
        for a, axis in zip(TINY.arrays().values(), axes, strict=True)
    ]
    assert_same_as_xla(lambda f: gradients(jax.vmap(f, axes)), *arrays)


def test_per_example_gradients(kernels):
    assert_same_as_xla(lambda f: jax.vmap(gradients(f), (0, 0, None, 0)), *TINY.arrays().values())


def test_checkpoint(kernels):
    assert_same_as_xla(lambda f: gradients(jax.checkpoint(f)), *TINY.arrays().values())


def test_gradients_of_gradients(kernels):
    def second(function):
        return gradients(lambda *args: sum(jnp.sum(g**2) for g in gradients(function)(*args)) / 99)

    assert_same_as_xla(second, *TINY.arrays().values())


def test_a_batch_too_large_to_index_goes_in_pieces(kernels, monkeypatch, retrace):
    monkeypatch.setattr(_launch, "_MOST_ELEMENTS", 45)
    case = Conv((5, 5, 2), (2,))
    check(case.function("pallas"), case.oracle(), case.arrays())


def test_an_example_too_large_to_index_is_refused():
    x = jax.ShapeDtypeStruct((2**15, 2**15, 2), bf16)
    im2col = functools.partial(jd.deform_im2col, kernel_size=(1, 1))
    with pytest.raises(ValueError, match=r"the kernels count to 2\*\*31"):
        kernels_in(im2col, x, x)


@pytest.mark.parametrize("mode", ["shard_map", "explicit"])
def test_a_sharded_batch_has_the_gradients_of_one_device(mode):
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    specs = P("data"), P("data"), P(), P("data")
    arrays = list(Conv((4, 5, 2), (2,), 3).arrays().values())
    function = positional(None)
    want = jax.jit(gradients(function))(*arrays)
    with jax.set_mesh(mesh):
        if mode == "shard_map":
            function = jax.shard_map(function, in_specs=specs, out_specs=P("data"))
        arrays = [jax.device_put(a, spec) for a, spec in zip(arrays, specs, strict=True)]
        assert_close(jax.jit(gradients(function))(*arrays), want, 1e-5)
