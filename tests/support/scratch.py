"""Layers of real size for every op that samples, and the memory that their gradients take."""

import functools

import jax
import jax.numpy as jnp

import jaxdeform as jd
from jaxdeform._examples import Example
from tests.support.harness import with_gradients

_PYRAMID = (100, 167), (50, 84), (25, 42), (13, 21)
_PIXELS = sum(height * width for height, width in _PYRAMID)
_C3 = {"x": (100, 168, 128), "offset": (100, 168, 18), "mask": (100, 168, 9)}

# Each one's usual batch, and the call.
CALLS = {
    "deform_conv": (8, Example(jd.deform_conv, _C3 | {"kernel": (3, 3, 128, 128)})),
    "deform_im2col": (2, Example(jd.deform_im2col, _C3, {"kernel_size": (3, 3)})),
    "deform_aggregate": (
        64,
        Example(
            jd.deform_aggregate,
            {"x": (56, 56, 64), "offset": (56, 56, 72), "weights": (56, 56, 36)},
        ),
    ),
    "deform_attention": (
        2,
        Example(
            jd.deform_attention,
            {
                "value": (_PIXELS, 8, 32),
                "locations": (_PIXELS, 8, 4, 4, 2),
                "weights": (_PIXELS, 8, 4, 4),
            },
            {"level_shapes": _PYRAMID},
        ),
    ),
    "grid_sample": (8, Example(jd.grid_sample, {"x": (180, 320, 64), "grid": (180, 320, 2)})),
    "roi_align": (
        2,
        Example(jd.roi_align, {"x": (100, 168, 256), "boxes": (512, 4)}, {"output_size": 7}),
    ),
    "bicubic": (
        16,
        Example(jd.warp, {"x": (512, 512, 3), "flow": (512, 512, 2)}, {"mode": "bicubic"}),
    ),
}


def box_head(dtype, implementation, place=lambda arrays: arrays):
    """`roi_align` on a pyramid, compiled alone and with its gradients, and its output's type."""
    maps = [jax.ShapeDtypeStruct((2, 800 // s, 1344 // s, 256), dtype) for s in (4, 8, 16, 32)]
    arrays = {"x": maps, "boxes": jax.ShapeDtypeStruct((2, 512, 4), jnp.float32)}
    options = {"output_size": 7, "spatial_scale": (1 / 4, 1 / 8, 1 / 16, 1 / 32)}
    function = functools.partial(jd.roi_align, **options, implementation=implementation)
    output = jax.ShapeDtypeStruct((2, 512, 7, 7, 256), dtype)
    forward = jax.jit(function).lower(**place(arrays))
    both = with_gradients(function).lower(*place((arrays, output)))
    return [forward.compile(), both.compile()], output


def scratch_and_arrays(name, times, implementation, place=lambda arrays: arrays):
    """The bytes of both passes' scratch, and of their inputs and outputs, at `times` the batch."""
    batch, example = CALLS[name]
    spec = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    arrays = {
        array: spec(shape if array == "kernel" else (times * batch, *shape))
        for array, shape in example.shapes.items()
    }
    function = functools.partial(example.op, **example.options, implementation=implementation)
    cotangent = spec(jax.eval_shape(function, **arrays).shape)
    memory = with_gradients(function).lower(*place((arrays, cotangent))).compile().memory_analysis()
    return memory.temp_size_in_bytes, memory.argument_size_in_bytes + memory.output_size_in_bytes
