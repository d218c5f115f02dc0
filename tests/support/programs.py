"""A call on every route of every op, in shapes that take each of the kernels' branches."""

import dataclasses
import functools
from collections.abc import Callable
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import FragmentedArray

import jaxdeform as jd
from jaxdeform._examples import Example
from jaxdeform._runtime.op import Spec
from tests.support import routes
from tests.support.geometry import TF32, Conv
from tests.support.harness import bf16, f16, f32, with_gradients
from tests.support.routes import (
    COLUMNS,
    DEPTHWISE,
    DEPTHWISE_BANDED,
    DEPTHWISE_FUSED,
    FUSED,
    FUSED_FORWARD,
    IN_PARTS,
    SCATTER,
    SUMS,
)


@dataclasses.dataclass
class Program:
    op: Callable
    types: dict
    route: set
    on_hopper: set | None = None  # if its route differs

    def route_on(self, device):
        route = self.on_hopper if self.on_hopper and device.is_hopper else self.route
        if device.has_mma:
            return route
        return (
            DEPTHWISE
            if route == DEPTHWISE_BANDED
            else (route - FUSED) | (COLUMNS if route & FUSED else set())
        )

    def lowered(self, place=lambda types: types):
        """Both passes, for CUDA."""
        function = functools.partial(self.op, implementation="pallas")
        arguments = self.types, jax.eval_shape(function, **self.types)
        traced = with_gradients(function).trace(*place(arguments))
        with mock.patch.object(FragmentedArray, "select", _checked_select):
            return traced.lower(lowering_platforms=("cuda",))


def _checked_select(condition, a, b, select=FragmentedArray.select):
    result = select(condition, a, b)
    assert result.is_signed == a.is_signed, "Mosaic lost the sign of a `jnp.where`."
    return result


def conv(case, on_hopper=COLUMNS, elsewhere=COLUMNS, to_image=IN_PARTS):
    return Program(case.function(None), case.types(), elsewhere | to_image, on_hopper | to_image)


def call(op, route, dtype, options=(), **shapes):
    dtypes = {"grid": f32, "locations": f32, "boxes": f32}
    types = {name: Spec(shape, dtypes.get(name, dtype)) for name, shape in shapes.items()}
    return Program(functools.partial(op, **dict(options)), types, route)


def without_gradient(op, route, options, **shapes):
    example = Example(op, shapes, options, tuple(shapes.keys() & {"classes"}), False)

    def function(implementation, **arrays):
        return example(arrays, implementation=implementation)

    return call(function, route, f32, **shapes)


def aggregate(route, dtype, depth, **options):
    shapes = {"x": (2, 29, 28, 2 * depth), "offset": (2, 29, 28, 32), "weights": (2, 29, 28, 16)}
    options |= {"offset_scale": 2.0, "remove_center": True}
    return call(jd.deform_aggregate, SUMS | route, dtype, options, **shapes)


def attention(route, dtype, depth, **options):
    points = 2, 30, 3, 2, 4
    shapes = {"value": (2, 500, 3, depth), "locations": (*points, 2), "weights": points}
    options["level_shapes"] = (20, 20), (10, 10)
    return call(jd.deform_attention, SUMS | route, dtype, options, **shapes)


def warp(dtype, x, to_image=SCATTER, **options):
    grid = *x[:-1], len(x) - 2
    return call(jd.grid_sample, COLUMNS | to_image, dtype, options, x=x, grid=grid)


def roi(dtype, sizes, channels, **options):
    def pool(boxes, implementation, **maps):
        scales = [2.0**-level for level in range(len(sizes))]
        options.update(spatial_scale=scales, implementation=implementation)
        return jd.roi_align(list(maps.values()), boxes, 7, **options)

    maps = {f"x{level}": (2, *size, channels) for level, size in enumerate(sizes)}
    return call(pool, routes.ROI, dtype, boxes=(2, 50, 4), **maps)


def depthwise(dtype, x, size, multiplier=1, route=DEPTHWISE, **options):
    kernel = *size, 1, multiplier * x[-1]
    return call(jd.depthwise_conv, route, dtype, options, x=x, kernel=kernel)


def activated(route, dtype, x, size, activation, multiplier=1, **options):
    features, options = multiplier * x[-1], options | {"activation": activation}
    shapes = {"x": x, "kernel": (*size, 1, features), "bias": (features,)}
    return call(jd.depthwise_conv, route, dtype, options, **shapes)


def packed(route, dtype, x, taps, **options):
    def convolve(ids, **arguments):
        return jd.depthwise_conv(**arguments, segment_ids=ids.astype("int32"), padding="CAUSAL")

    return call(convolve, route, dtype, options, x=x, kernel=(taps, 1, x[-1]), ids=x[:-1])


def blocks(dtype, x, **options):
    return call(jd.block_expand, routes.BLOCKS, dtype, options, x=x)


PROGRAMS = {
    "conv": conv(Conv((16, 32, 33, 64), (3, 3), 64, dtype=bf16), FUSED, FUSED),
    "conv-256": conv(Conv((16, 32, 33, 112), (3, 3), 200, dtype=f16, border="mmcv"), FUSED),
    "conv-tf32": conv(Conv((16, 32, 33, 40), (3, 3), 40, **TF32), FUSED, FUSED),
    "conv-split": conv(
        Conv((2, 50, 84, 128), (3, 3), 256, dtype=bf16), FUSED, to_image=routes.IN_PARTS
    ),
    "conv-merged-groups": conv(
        Conv((16, 32, 33, 128), (3, 3), 128, groups=16, dtype=bf16), FUSED, FUSED
    ),
    "conv-narrow-groups": conv(
        Conv((16, 32, 33, 64), (3, 3), 64, offset_groups=8, dtype=bf16),
        *[FUSED_FORWARD] * 2,
        IN_PARTS,
    ),
    "conv-edvr": conv(
        Conv((4, 64, 64, 64), (3, 3), 64, offset_groups=8, **TF32), *[FUSED_FORWARD] * 2, IN_PARTS
    ),
    # The most shared memory that the forward kernel takes on Ada.
    "conv-3-d-narrow-groups": conv(
        Conv((4, 9, 32, 33, 32), (1, 1, 3), 128, offset_groups=4, **TF32),
        *[FUSED_FORWARD] * 2,
        IN_PARTS,
    ),
    "conv-512": conv(Conv((2, 25, 42, 512), (3, 3), 512, **TF32)),
    "conv-3-d": conv(
        Conv((1, 4, 5, 6, 56), (1, 2, 3), 7, groups=7, offset_groups=2), to_image=SCATTER
    ),
    "conv-in-chunks": conv(
        Conv((1, 2**23, 8), (3,), mask=False, border="caffe"), to_image=IN_PARTS
    ),
    "im2col": call(
        jd.deform_im2col,
        COLUMNS | SCATTER,
        f16,
        {"kernel_size": (3,)},
        x=(2, 9, 3),
        offset=(2, 9, 3),
    ),
    "im2col-in-parts": call(
        jd.deform_im2col,
        COLUMNS | IN_PARTS,
        bf16,
        {"kernel_size": (3, 3)},
        x=(8, 50, 84, 256),
        offset=(8, 50, 84, 18),
    ),
    "aggregate": aggregate(IN_PARTS, bf16, 32),
    "aggregate-deep": aggregate(IN_PARTS, f32, 40),
    "attention": attention(SCATTER, bf16, 32),
    "attention-odd": attention(SCATTER, f32, 7, border="caffe"),
    "attention-discrete": attention(SCATTER, f16, 16, method="discrete"),
    "grid_sample": warp(f32, (2, 99, 98, 3), IN_PARTS),
    "grid_sample-3-d": warp(bf16, (2, 4, 5, 6, 3), padding_mode="reflection"),
    "grid_sample-volume": warp(f16, (1, 40, 50, 60, 1), IN_PARTS),
    "grid_sample-bicubic": warp(
        f32, (2, 49, 48, 3), IN_PARTS, mode="bicubic", padding_mode="reflection"
    ),
    "grid_sample-tricubic": warp(bf16, (1, 40, 9, 8, 1), IN_PARTS, mode="bicubic", fill_value=-1),
    "warp": call(
        jd.warp,
        COLUMNS | SCATTER,
        f16,
        {"padding_mode": "wrap"},
        x=(3, 9, 8, 40),
        flow=(1, 9, 8, 2),
    ),
    "splat": call(jd.splat, routes.SPLAT | IN_PARTS, f32, x=(2, 99, 98, 4), flow=(2, 99, 98, 2)),
    "resize": call(jd.resize, routes.STRIPS, bf16, {"size": (256, 200)}, x=(8, 64, 50, 256)),
    "resize-3-d": call(
        jd.resize, routes.STRIPS, f16, {"size": (9, 3, 20), "mode": "cubic"}, x=(2, 4, 7, 5, 3)
    ),
    "map_coordinates": call(
        jd.ndimage.map_coordinates,
        COLUMNS | IN_PARTS,
        f32,
        {"order": 5, "mode": "wrap"},
        input=(99, 98),
        coordinates=(2, 9999),
    ),
    "map_coordinates-3-d": call(
        jd.ndimage.map_coordinates,
        COLUMNS | SCATTER,
        f16,
        {"order": 2, "mode": "nearest", "prefilter": False},
        input=(40, 9, 8),
        coordinates=(3, 999),
    ),
    "grid_sample-tiny": warp(f32, (70_000, 3, 2, 8), SCATTER),
    "grid_sample-nearest": warp(f16, (2, 9, 8, 8), mode="nearest", padding_mode="border"),
    "roi_align": roi(bf16, [(40, 67), (20, 34), (10, 17), (5, 9)], 256, sampling_ratio=2),
    "roi_align-float32": roi(f32, [(21, 30)], 200),
    "roi_align-odd": roi(f16, [(9, 7), (1, 1)], 3, aligned=False),
    "depthwise-3x3": depthwise(bf16, (2, 33, 36, 8), (3, 3), route=routes.DEPTHWISE_BOTH),
    "depthwise-dilated": depthwise(f32, (2, 20, 20, 8), (3, 3), kernel_dilation=3),
    "depthwise-5x5": depthwise(f16, (2, 9, 9, 6), (5, 5)),
    "depthwise-7x7": depthwise(bf16, (2, 14, 14, 8), (7, 7), strides=2),
    "depthwise-1-d": depthwise(f32, (2, 99, 7), (5,), multiplier=2),
    "depthwise-banded": depthwise(bf16, (64, 28, 28, 80), (9, 9), route=DEPTHWISE_BANDED),
    "depthwise-31x31": depthwise(f16, (8, 56, 56, 64), (31, 31), route=DEPTHWISE_BANDED),
    "depthwise-63-silu": activated(DEPTHWISE_BANDED, bf16, (32, 999, 80), (63,), "silu"),
    "depthwise-causal-silu": activated(
        DEPTHWISE_FUSED, bf16, (8, 4096, 4096), (4,), "silu", padding="CAUSAL"
    ),
    "depthwise-packed": packed(DEPTHWISE_FUSED, bf16, (2, 99, 8), 4, activation="silu"),
    "depthwise-packed-both": packed(routes.DEPTHWISE_BOTH, f32, (2, 99, 6), 3),
    "depthwise-packed-dilated": packed(DEPTHWISE, f16, (2, 99, 8), 20, kernel_dilation=2),
    "depthwise-8-silu": activated(DEPTHWISE_FUSED, f32, (2, 7, 8), (8,), "silu"),
    "depthwise-odd-relu": activated(DEPTHWISE_FUSED, f16, (2, 9, 7), (3,), "relu"),
    "depthwise-3x3-silu": activated(DEPTHWISE, bf16, (2, 24, 24, 8), (3, 3), "silu"),
    "depthwise-7x7-relu": activated(DEPTHWISE, f32, (2, 28, 28, 3), (7, 7), "relu", multiplier=2),
    "normalize": call(jd.normalize, routes.SHORT_ROWS, bf16, {"return_norm": True}, x=(3, 2048)),
    "normalize-long": call(jd.normalize, routes.LONG_ROWS, f32, {"ord": 1}, x=(3, 100_001)),
    "upsample": call(jd.upsample_nearest, routes.BOXES, bf16, {"size": (7, 10)}, x=(2, 3, 5, 3)),
    "blocks-by-channel": blocks(bf16, (2, 9, 9, 8), block=(3, 3), padding=1),
    "blocks-by-tap": blocks(f32, (2, 5, 9, 9, 4), block=(2, 3, 3), strides=2, order="tap"),
    "block_shrink": call(
        jd.block_shrink, routes.BLOCKS, f16, {"size": (5,), "block": (3,)}, blocks=(2, 3, 6)
    ),
    "nms": without_gradient(
        jd.nms, routes.NMS, {"iou_threshold": 0.5}, boxes=(3, 2000, 4), scores=(3, 2000)
    ),
    "nms-classes": without_gradient(
        jd.nms, routes.NMS, {"iou_threshold": 0.5}, boxes=(9, 4), scores=(9,), classes=(9,)
    ),
    "assign": without_gradient(jd.assign, routes.ASSIGN, {}, cost=(3, 300, 30)),
    "assign-largest": without_gradient(jd.assign, routes.ASSIGN, {}, cost=(3, 2000, 2048)),
}
# Between them these have every kernel. The others differ in shapes and dtypes alone.
EVERY_KERNEL = {
    *("conv", "grid_sample", "attention", "grid_sample-nearest", "depthwise-7x7"),
    *("normalize-long", "upsample", "blocks-by-channel", "depthwise-odd-relu", "roi_align-float32"),
    *("depthwise-3x3", "depthwise-banded", "im2col-in-parts", "grid_sample-tiny"),
    *("nms", "assign", "resize"),
}
