"""A small call of every op with kernels, for `python -m jaxdeform` and the conformance tests."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxdeform as jd
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.indexing import Shape

_SHARED = "kernel", "bias"


@dataclasses.dataclass(frozen=True)
class Example:
    """A call of an op, as a function from floats to floats, which any transformation can take.

    Attributes:
      shapes: without the batch axes, which all arrays have but a `kernel` and a `bias`.
      integers: the arrays that the op takes as integers. It gets 1 for a positive number, or 0.
      differentiable: whether the op has a backward pass.
    """

    op: Callable[..., Any]
    shapes: Mapping[str, Shape]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    integers: tuple[str, ...] = ()
    differentiable: bool = True

    def __call__(self, arrays: Mapping[str, Any], **options: Any) -> Array:
        integers = {name: _is_positive(as_array(arrays[name])) for name in self.integers}
        result = self.op(**{**arrays, **integers}, **self.options, **options)
        result = result[0] if isinstance(result, tuple) else result
        return result if self.differentiable else result.astype(np.float32)

    def arrays(self, batch: Shape, dtype: DTypeLike = np.float32, seed: int = 0) -> dict[str, Any]:
        random = np.random.default_rng(seed)
        return {
            name: random.uniform(-1, 1, batch * (name not in _SHARED) + shape).astype(dtype)
            for name, shape in self.shapes.items()
        }


@jax.jit
def _is_positive(array: Array) -> Array:
    return (array > 0).astype(np.int32)


def map_coordinates(input: Any, coordinates: Any, **options: Any) -> Array:
    """Of a batch of planes, since the op itself has no batch axes."""
    function = functools.partial(jd.ndimage.map_coordinates, **options)
    for _ in range(input.ndim - 2):
        function = jax.vmap(function)
    return function(as_array(input), as_array(coordinates))


EXAMPLES = [
    Example(jd.deform_conv, {"x": (5, 8), "offset": (5, 2), "mask": (5, 2), "kernel": (2, 8, 8)}),
    Example(jd.deform_im2col, {"x": (5, 3), "offset": (5, 2)}, {"kernel_size": (2,)}),
    Example(
        jd.deform_aggregate,
        {"x": (5, 4), "offset": (5, 4), "weights": (5, 4)},
        {"kernel_size": (2,)},
    ),
    Example(
        jd.deform_attention,
        {"value": (8, 2, 2), "locations": (3, 2, 2, 1, 2), "weights": (3, 2, 2, 1)},
        {"level_shapes": ((2, 3), (1, 2))},
    ),
    Example(jd.grid_sample, {"x": (3, 4, 3), "grid": (2, 5, 2)}),
    Example(jd.warp, {"x": (3, 4, 2), "flow": (3, 4, 2)}, {"padding_mode": "wrap"}),
    Example(jd.splat, {"x": (3, 4, 2), "flow": (3, 4, 2)}),
    Example(jd.resize, {"x": (5, 2, 3)}, {"size": (3, 5)}),
    Example(
        map_coordinates,
        {"input": (3, 4), "coordinates": (2, 5)},
        {"order": 2, "mode": "reflect", "prefilter": False},
    ),
    Example(
        jd.roi_align,
        {"x": (5, 6, 2), "boxes": (3, 4), "offset": (3, 2, 1, 2)},
        {"output_size": (2, 1), "spatial_scale": 5.0, "aligned": False},
    ),
    Example(jd.depthwise_conv, {"x": (5, 6), "kernel": (3, 1, 6)}, {"strides": 2}),
    Example(jd.normalize, {"x": (3, 6)}),
    Example(jd.upsample_nearest, {"x": (2, 3, 2)}, {"size": (3, 6)}),
    Example(jd.block_expand, {"x": (3, 4, 2)}, {"block": (2, 2)}),
    Example(jd.block_sequence, {"x": (5, 2)}, {"block": (3,), "order": "tap"}),
    Example(jd.block_shrink, {"blocks": (3, 6)}, {"size": (5,), "block": (3,)}),
    Example(
        jd.nms,
        {"boxes": (40, 4), "scores": (40,), "classes": (40,)},
        {"iou_threshold": 0.0, "score_threshold": -0.8},
        integers=("classes",),
        differentiable=False,
    ),
    Example(jd.assign, {"cost": (4, 6)}, differentiable=False),
]
