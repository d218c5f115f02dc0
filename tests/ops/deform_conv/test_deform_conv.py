"""Outputs and all gradients against independent oracles."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform._ops.deform_conv import config
from jaxdeform._ops.deform_conv.fused.forward import FusedForward
from jaxdeform._runtime.device import A100, B200, H100, T4
from jaxdeform._sampling.gather import Gather
from tests.support import reference
from tests.support.geometry import TF32, Conv, convs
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
    torch_oracle,
    with_gradients,
    xla_oracle,
)
from tests.support.routes import (
    COLUMNS,
    FUSED,
    FUSED_FORWARD,
    IN_PARTS,
    SCATTER,
    changed,
    image_kernels,
    on,
    selected,
    to_image,
)

SMALL = {
    "v1-rgb": Conv((2, 5, 7, 3), (3, 3), mask=False, bias=True),
    "rgb-bfloat16": Conv((2, 5, 7, 3), (3, 3), dtype=bf16, offset_dtype=f32, bias=True),
    "narrow-groups": Conv((1, 5, 6, 56), (3, 3), offset_groups=7, dtype=bf16, border="mmcv"),
    "both-groups": Conv((2, 6, 5, 6), (2, 3), groups=2, offset_groups=3, border="caffe"),
    "seven-groups": Conv((1, 4, 5, 112), (1, 1), 14, groups=7, dtype=f16),
    "strided": Conv((2, 9, 8, 40), (3, 2), 5, (2, 3), ((0, 2), (3, 1)), (2, 1), dtype=f16),
    "two-owners": Conv((1, 3, 3, 232), (1, 3), 3, dtype=bf16),
    "four-owners": Conv((1, 3, 5, 64), (1, 1), 3),
    "7x7": Conv((1, 4, 3, 2), (7, 7)),
    "1-d": Conv((3, 17, 12), (5,), strides=(2,), offset_groups=2),
    "3-d": Conv((1, 3, 4, 3, 4), (2, 3, 2), offset_groups=2, border="caffe", sigma=0.7),
}

LARGE = {
    "25x42": Conv((3, 25, 42, 512), (3, 3), 512, dtype=bf16),
    "fused": Conv((9, 25, 42, 256), (3, 3), 256, dtype=bf16, bias=True),
    "fused-float16": Conv((5, 51, 83, 96), (3, 3), 40, offset_groups=3, dtype=f16, border="mmcv"),
    "fused-one-chunk": Conv((2, 128, 128, 64), (3, 3), 64, dtype=bf16),
    "fused-narrow": Conv((5, 63, 64, 64), (3, 3), 64, offset_groups=8, dtype=bf16),
    "narrow-3-d": Conv((2, 16, 32, 32, 32), (3, 3, 3), 32, **TF32),
    "fused-3-d": Conv((3, 9, 23, 25, 48), (3, 3, 3), 192, dtype=bf16, offset_dtype=f32),
    "fused-1-d": Conv((7, 2001, 128), (3,), 136, dtype=f16, mask=False),
    "fused-ragged": Conv((5, 51, 83, 112), (2, 2), 112, dtype=f16, border="caffe"),
    "fused-two-groups": Conv((4, 99, 101, 256), (3, 3), 128, (2, 2), offset_groups=2, dtype=bf16),
    "fused-resnext": Conv((4, 33, 42, 256), (3, 3), 256, groups=32, dtype=bf16),
    "fused-batch-2": Conv((2, 50, 84, 256), (3, 3), 256, dtype=bf16),
    "fused-split": Conv((2, 45, 67, 128), (3, 3), 120, dtype=f16),
    "tf32": Conv((3, 61, 83, 96), (3, 3), 96, **TF32),
    "tf32-40": Conv((3, 57, 75, 40), (3, 3), 40, border="mmcv", **TF32),
    "tf32-200": Conv((2, 50, 84, 200), (3, 3), 200, **TF32),
    "tf32-resnext": Conv((2, 33, 42, 256), (3, 3), 256, groups=32, **TF32),
    "tf32-512": Conv((2, 25, 42, 512), (3, 3), 512, **TF32),
    "float32": Conv((2, 50, 84, 112), (5, 5), 96, strides=(2, 2), offset_groups=2),
    "few-samples": Conv((2, 50, 84, 64), (3, 3), 8, strides=(2, 2)),
    "resnext": Conv((2, 25, 42, 128), (3, 3), 128, groups=32, dtype=bf16),
    "depthwise": Conv((2, 25, 42, 24), (7, 7), 24, groups=24, dtype=f16),
    "rgb": Conv((2, 300, 301, 3), (3, 3), 16, border="caffe"),
    "32-bit-keys": Conv((2, 300, 301, 33), (1, 3), 16),
    "70000-images": Conv((70_000, 1, 1, 8), (1, 1), sigma=0.5),
}
ROUTES = {  # on Hopper, and on other cards with room for them
    **dict.fromkeys(["fused", "fused-3-d", "fused-1-d", "fused-batch-2"], (FUSED, COLUMNS)),
    **dict.fromkeys(["fused-one-chunk", "fused-resnext"], (FUSED, FUSED)),
    **dict.fromkeys(["narrow-3-d", "tf32", "tf32-40", "tf32-resnext"], (FUSED, FUSED)),
    **dict.fromkeys(["fused-narrow", "fused-float16"], (FUSED_FORWARD, FUSED_FORWARD)),
    **dict.fromkeys(["fused-ragged", "fused-two-groups"], (FUSED, FUSED_FORWARD)),
    "fused-split": (FUSED, COLUMNS),
    "tf32-200": (FUSED_FORWARD, COLUMNS),
}


@cases(SMALL)
def test_matches_the_loop(case, implementation):
    route = on(implementation, COLUMNS | to_image(case.function(None), case.types()))
    check(case.function(implementation), case.oracle(), case.arrays(), route=route)


@hypothesis.given(case=convs())
def test_any_geometry_matches_the_loop(case, implementation):
    route = on(implementation, COLUMNS | to_image(case.function(None), case.types()))
    check(case.function(implementation), case.oracle(), case.arrays(), route=route)


@cases({name: SMALL[name] for name in ("v1-rgb", "narrow-groups", "3-d")})
def test_im2col_matches_the_loop(case, implementation):
    arrays = {name: a for name, a in case.arrays().items() if name not in ("kernel", "bias")}
    function = functools.partial(
        jd.deform_im2col,
        kernel_size=case.size,
        border=case.border,
        **case.options,
        implementation=implementation,
    )
    oracle = case.oracle(reference.im2col, size=case.size)
    check(function, oracle, arrays, route=on(implementation, COLUMNS | to_image(function, arrays)))


def test_fewer_lanes_own_a_sample_if_samples_are_few_and_wide():
    def owners(case):
        return selected(case.function(None), case.types(), A100).backward.owners

    assert [owners(SMALL[name]) for name in ("two-owners", "four-owners")] == [2, 4]
    assert [owners(Conv((n, 25, 42, 512), (3, 3), 512)) for n in (2, 16, 32)] == [2, 4, 8]
    assert owners(Conv((1, 3, 3, 64), (3, 3), dtype=bf16)) == 8


def passes(config):
    """The kernels of a `Config`, but for the image's gradient."""
    if isinstance(config.backward, Gather):
        return COLUMNS if isinstance(config.forward, Gather) else FUSED_FORWARD
    return (
        FUSED
        if isinstance(config.forward, FusedForward)
        else FUSED ^ {"fused_forward", "gather_columns"}
    )


@pytest.mark.parametrize("card", [H100, A100, B200, T4], ids=["H100", "A100", "B200", "T4"])
def test_cards_fuse_where_there_is_enough_work(card):
    for name, case in LARGE.items():
        chosen = selected(case.function(None), case.types(), card)
        on_hopper, elsewhere = ROUTES.get(name, (COLUMNS, COLUMNS))
        assert passes(chosen) == {H100: on_hopper, T4: COLUMNS}.get(card, elsewhere), name


@needs_gpu
@pytest.mark.parametrize("name", LARGE)
def test_large_shapes_match_float64_and_repeat_exactly(name, kernels, device):
    case = LARGE[name]
    config = selected(case.function(None), case.types(), device)
    route = passes(config) | image_kernels(config)
    check_large(case.function(None), case.arrays(), kernels, route, case.limit)


@needs_gpu
def test_an_edvr_layer_trains_as_on_xla_and_the_same_twice(kernels):
    x, aim = normal(0, (4, 64, 64, 64)), normal(1, (4, 64, 64, 64), scale=0.1)

    def training(implementation):
        fields = {"offset_groups": 8, "precision": "default", "implementation": implementation}
        layer = jd.linen.DeformConv(64, (3, 3), **fields)
        loss = jax.value_and_grad(lambda p, x: jnp.mean((layer.apply(p, x) - aim) ** 2), (0, 1))
        return jax.jit(loss), jax.jit(layer.init)(jax.random.key(0), x)

    (step, start), (on_xla, _) = training(kernels), training("xla")
    start["params"]["offset"]["kernel"] = normal(2, (3, 3, 64, 216), scale=0.05)
    assert_close(step(start, x), on_xla(start, x), 2e-3)

    def train(variables):
        for _ in range(10):
            loss, (gradients, _) = step(variables, x)
            variables = jax.tree.map(lambda p, g: p - 4 * g, variables, gradients)
        return loss, variables

    first, second = train(start), train(start)
    assert first[0] < step(start, x)[0] / 2
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_a_transposed_dy_gives_the_same_gradient(kernels):
    case = Conv((2, 5, 7, 4), (3, 3), 6, groups=2)
    transposing = changed(case.function(None), case.types(), transposes_dy=True)
    check(case.function(transposing), case.oracle(), case.arrays(), route=COLUMNS | SCATTER)


def test_an_output_too_large_for_the_kernels_to_index_goes_through_the_columns():
    for side, route in (2048, FusedForward), (4096, Gather):
        case = Conv((1, side, side, 32), (1, 1), 256, **TF32)
        assert isinstance(selected(case.function(None), case.types()).forward, route)


def test_float64_goes_through_xla():
    case = Conv((1, 4, 5, 4), (3, 3), offset_groups=2, dtype="float64")
    with jax.enable_x64(True):
        check(case.function("xla"), case.oracle(), case.arrays())


def test_kernels_run_with_x64_enabled(kernels):
    case = Conv((1, 4, 5, 4), (2, 2))
    with jax.enable_x64(True):
        check(case.function(kernels), case.oracle(), case.arrays(), route=COLUMNS | SCATTER)


@pytest.mark.parametrize("sigma", [0.0, 2.0])
def test_matches_torchvision(sigma, implementation):
    ops = pytest.importorskip("torchvision.ops")
    geometry = (2, 1), ((1, 1), (2, 2)), (1, 2)
    case = Conv((2, 7, 6, 12), (3, 2), 6, *geometry, 2, 3, bias=True, sigma=sigma)

    def torchvision(x, offset, kernel, bias, mask):
        x, offset, mask = (a.permute(0, 3, 1, 2) for a in (x, offset, mask))
        weight = kernel.permute(3, 2, 0, 1)
        y = ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 2), (1, 2), mask)
        return y.permute(0, 2, 3, 1)

    check(case.function(implementation), torch_oracle(torchvision), case.arrays())


@pytest.mark.parametrize(
    ("images", "chunk"),
    [(5, config.ChunkSize(3, 35)), (2, config.ChunkSize(1, 8))],
    ids=["images", "queries"],
)
def test_chunks_give_the_whole(images, chunk, kernels):
    case = Conv((images, 5, 7, 4), (3, 3))
    chunked = changed(case.function(None), case.types(), forward_chunk=chunk, backward_chunk=chunk)
    check(case.function(chunked), case.oracle(), case.arrays(), route=COLUMNS | SCATTER)


@pytest.mark.parametrize(
    ("shape", "chunk"),
    [
        ((2, 64, 64, 64), (2, 4096)),
        ((8, 128, 128, 64), (4, 16384)),
        ((2, 724, 724, 64), (1, 43682)),
    ],
)
def test_a_chunk_is_an_even_size_of_the_batch_or_of_an_image(shape, chunk):
    """A query takes 9,136 bytes: 768 MiB hold five of these images, and half of it 44,073."""
    case = Conv(shape, (7, 7), 256, dtype=bf16)
    assert selected(case.function(None), case.types()).backward_chunk == config.ChunkSize(*chunk)


@needs_gpu
@pytest.mark.parametrize(
    ("x", "route"),
    [((8, 32, 32, 8), IN_PARTS), ((8, 48, 48, 128), IN_PARTS), ((8000, 2, 2, 128), SCATTER)],
)
def test_outputs_changed_in_place_start_anew_in_a_loop_over_chunks(x, route, kernels):
    case, chunk = Conv(x, (3, 3), offset_groups=2), config.ChunkSize(x[0] // 4, x[1] * x[2])
    function = case.function(None)
    chunked = changed(function, case.types(), forward_chunk=chunk, backward_chunk=chunk)
    check(case.function(chunked), xla_oracle(function), case.arrays(), route=COLUMNS | route)


@needs_gpu
@pytest.mark.parametrize("shape", [(8, 256, 256, 64), (1, 724, 724, 64)])
def test_scratch_does_not_grow_with_the_columns(shape, kernels):
    case = Conv(shape, (7, 7), 256, dtype=bf16)
    function, arrays = case.function(kernels), jax.device_put(case.arrays())
    cotangent = function(**arrays)
    both = with_gradients(function).lower(arrays, cotangent).compile()
    assert both.memory_analysis().temp_size_in_bytes < 1e9

    # The output is linear in each of these, so each one's gradient dotted with it gives the same.
    y, gradients = both(arrays, cotangent)
    want = (y.astype(f32) * cotangent).sum()
    for name in ("x", "kernel", "mask"):
        assert_close((gradients[name].astype(f32) * arrays[name]).sum(), want, 1e-3)
