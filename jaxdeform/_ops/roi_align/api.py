"""`roi_align`: its documentation, and the checks of its arguments."""

import functools
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence, ValuesView
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxdeform._ops.roi_align.bins import MOST_SAMPLES
from jaxdeform._ops.roi_align.boxes import Binning, level_of_map
from jaxdeform._ops.roi_align.op import PoolBins
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation, widen
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array, exceeds, from_tensor, plain
from jaxdeform._shapes.window import per_axis

_MOST_BINS = 250_000_000  # of one image, so that an int32 can index their table


def roi_align(
    x: ArrayLike | Sequence[ArrayLike],
    boxes: ArrayLike,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int | None = None,
    aligned: bool = True,
    levels: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    offset_scale: float = 0.1,
    implementation: Implementation = None,
) -> Array:
    """Cuts each box into bins, and averages bilinear samples of a feature map in each.

    Args:
      x: a map `(..., H, W, C)`, or a sequence of them of one dtype, such as a feature pyramid.
        Booleans and integers, such as masks, are read as float32.
      boxes: `(..., R, 4)`, as (x1, y1, x2, y2) in the input image's pixels. Keep them in float32.
      output_size: the bins down and across, or an int for both.
      spatial_scale: a map's pixels for each of the image's, such as 1/16. One for each map.
      sampling_ratio: the samples along each side of a bin. None takes one for each pixel that the
        side spans, rounded up, box by box.
      aligned: whether a pixel's centre is half a pixel from its corner, as in detectron2 and mmcv.
        False is torchvision's default, and also makes each box at least a pixel wide.
      levels: ints `(..., R)`, the map in `x` that each box reads. By default a box of 224 pixels
        a side reads the map of scale 1/16, and each doubling the next.
      offset: `(..., R, *output_size, 2)`, as (dy, dx). It moves each bin by
        `offset * offset_scale` times its box's height and width: deformable RoI pooling.
      offset_scale: see `offset`.
      implementation: as in `deform_conv`.

    Returns:
      `(..., R, *output_size, C)`, in the dtype of `x` if that is a float, and otherwise float32.

    Example:
      >>> x = jnp.arange(16.0).reshape(4, 4, 1)
      >>> jd.roi_align(x, jnp.array([[0.0, 0, 4, 4]]), 2)[0, :, :, 0].tolist()
      [[2.5, 4.5], [10.5, 12.5]]
    """
    maps = check_maps(x)
    options = output_size, spatial_scale, sampling_ratio, aligned, offset_scale
    binning = check_options([level.shape[-3:-1] for level in maps], *options)
    boxes, levels, offset = check_boxes(binning, boxes, levels, offset)
    check_implementation(implementation)
    if boxes.shape[:-2] != maps[0].shape[:-3]:
        raise ValueError(
            f"boxes must have x's batch axes {maps[0].shape[:-3]}, and then (R, 4), so that each "
            f"image has its own R boxes. Got x {maps[0].shape}, boxes {boxes.shape}."
        )
    return pool_boxes(binning, implementation, maps, boxes, levels, offset)


@functools.partial(jax.jit, static_argnums=(0, 1))
def pool_boxes(
    binning: Binning,
    implementation: Implementation,
    maps: Sequence[Array],
    boxes: Array,
    levels: Array | None,
    offset: Array | None,
    images: Array | None = None,
) -> Array:
    """For checked arguments. `images`, `(..., R)`, indexes one more axis that each map then has."""
    if images is None:
        maps = [level[..., None, :, :, :] for level in maps]
    dtype = widen(maps[0]).dtype
    boxes = boxes.astype(dtype) if dtype == jnp.float64 else boxes
    table = binning.table(boxes, levels, offset, 0 if images is None else images[..., None, None])
    op = PoolBins(len(maps), adaptive=binning.sampling_ratio is None)
    (y,) = call(op, implementation, boxes.ndim - 2, table.astype(dtype), *maps)
    return y.reshape(*boxes.shape[:-1], *binning.output_size, y.shape[-1])


def check_maps(x: Any) -> list[Array]:
    if isinstance(x, Mapping):
        raise TypeError("x must be a map or a sequence of them, in order. Pass list(x.values()).")
    several = isinstance(x, Sequence | ValuesView)
    maps = list(map(_as_map, x if several else [x]))
    for level in maps:
        checks.image(level, 2)
    if len({(level.shape[:-3], level.shape[-1], level.dtype) for level in maps}) != 1:
        shapes = [level.shape for level in maps]
        only_last_differ = len({s[:-2] for s in shapes}) == 1 < len({s[-1] for s in shapes})
        raise ValueError(
            "x must be one or more maps with the same batch axes, channels and dtype, but it is "
            f"{[f'{level.dtype}{list(level.shape)}' for level in maps]}."
            + checks.channels_first(only_last_differ)
        )
    if _looks_channels_first(maps[0].shape[-3:]):
        warnings.warn(
            f"roi_align reads x {maps[0].shape} as a map of {maps[0].shape[-3:-1]}."
            f"{checks.channels_first(True)}",
            stacklevel=3,
        )
    return maps


def _as_map(x: Any) -> Array:
    """Masks are held as booleans or integers, and their bins' means are fractions."""
    x = x if x is None else as_array(x)
    exact = x is not None and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer))
    return x.astype(jnp.float32) if exact else checks.floating("x", x)


def _looks_channels_first(shape: Sequence[int]) -> bool:
    """Whether the first axis looks more like channels than the last, and the rest like an image."""
    if any(map(is_symbolic_dim, shape)):
        return False
    first, height, last = shape
    image = min(height, last) > 4 and max(height, last) <= 3 * min(height, last)
    too_tall = first % 32 == 0 and first >= 4 * height
    return image and (
        first == 3 or too_tall or (first % 128 == 0 and first != height and last % 32 != 0)
    )


def check_options(
    sizes: Sequence[Sequence[int]],
    output_size: Any,
    spatial_scale: Any,
    sampling_ratio: Any,
    aligned: Any,
    offset_scale: Any,
) -> Binning:
    """For maps of these sizes."""
    if output_size is None:
        raise ValueError("output_size must be a positive int or a pair of them, but it is None.")
    scales, sampling_ratio = plain(spatial_scale), plain(sampling_ratio)
    scales = scales if isinstance(scales, tuple) else (scales,)
    for scale in scales:
        checks.above_zero("spatial_scale", scale)
    if len(scales) != len(sizes):
        raise ValueError(
            f"spatial_scale must have a number for each of x's {len(sizes)} maps, but it is "
            f"{spatial_scale!r}."
        )
    if sampling_ratio is not None:
        checks.positive("sampling_ratio, unless it is None for adaptive,", sampling_ratio)
    _check_order(sizes, scales)
    return Binning(
        per_axis("output_size", output_size, 2),
        tuple(map(tuple, sizes)),
        tuple(map(float, scales)),
        sampling_ratio,
        checks.flag("aligned", aligned),
        checks.number("offset_scale", offset_scale),
    )


def _check_order(sizes: Sequence[Sequence[int]], scales: Sequence[float]) -> None:
    """Of two maps of one image, that with the greater scale cannot be the smaller."""
    for (size, scale), (other, its_scale) in itertools.permutations(
        zip(sizes, scales, strict=True), 2
    ):
        known = not any(map(is_symbolic_dim, (*size, *other)))
        if known and scale > its_scale and math.prod(size) < math.prod(other):
            raise ValueError(
                f"spatial_scale must fall as x's maps get smaller, but the maps are "
                f"{list(map(tuple, sizes))} and it is {tuple(scales)}. Is one in reverse order?"
            )


def check_boxes(
    binning: Binning, boxes: Any, levels: Any, offset: Any
) -> tuple[Array, Array | None, Array | None]:
    if boxes is None:
        raise TypeError("boxes must be an array of (..., R, 4), but it is None.")
    if isinstance(boxes, Sequence):
        boxes = [as_array(each) for each in boxes]
        if len(shapes := {each.shape for each in boxes}) > 1:
            raise ValueError(
                f"Each image must have as many boxes as the others, but they are {sorted(shapes)}. "
                "Pad the shorter lists with zeros, or use jaxdeform.convert.roi_align."
            )
    boxes = as_array(boxes)
    if not jnp.issubdtype(boxes.dtype, jnp.integer):
        boxes = checks.floating("boxes", boxes)
        size, scale = binning.sizes[0], binning.scales[0]
        checks.fine_enough("boxes", boxes, [n / scale for n in size if not is_symbolic_dim(n)])
    if boxes.ndim < 2 or boxes.shape[-1] != 4:
        rows = " Rows of (image, x1, y1, x2, y2) go to jaxdeform.convert.roi_align."
        raise ValueError(
            f"boxes must be (..., R, 4), as (x1, y1, x2, y2), but its shape is {boxes.shape}."
            + rows * (boxes.shape[-1:] == (5,))
        )
    shape = *boxes.shape[:-1], *binning.output_size, 2
    bins, ratio = math.prod(shape[-4:-1]), binning.sampling_ratio or 1
    if exceeds(bins, _MOST_BINS) or exceeds(bins * ratio**2, MOST_SAMPLES):
        raise ValueError(
            f"An image can have {_MOST_BINS:,} bins and {MOST_SAMPLES:,} samples at most, but its "
            f"bins would be {shape[-4:-1]}, with sampling_ratio={binning.sampling_ratio}."
        )
    offset = None if offset is None else checks.floating("offset", offset)
    if offset is not None and offset.shape != shape:
        raise ValueError(
            f"offset must have shape {shape}, a (dy, dx) for each bin, but its shape is "
            f"{offset.shape}." + checks.channels_first(offset.shape[-3:] == (2, *shape[-3:-1]))
        )
    scales = binning.scales
    if levels is not None:
        levels = _check_levels(levels, boxes.shape[:-1], len(scales))
    elif len(set(map(level_of_map, scales))) < len(scales):
        raise ValueError(
            f"Maps of spatial_scale {scales} are not an octave apart, so a box's size cannot "
            "choose among them. Pass levels."
        )
    return boxes, levels, offset


def _check_levels(levels: Any, shape: Sequence[int], count: int) -> Array:
    """An entry out of range is an error if it is known."""
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(levels))
    levels = jnp.asarray(levels) if traced else np.asarray(jax.device_get(from_tensor(levels)))
    if not jnp.issubdtype(levels.dtype, jnp.integer) and levels.size != 0:
        raise TypeError(f"levels must be an array of ints, but its dtype is {levels.dtype}.")
    if levels.shape != tuple(shape):
        raise ValueError(f"levels must have shape {shape}, one for each box, not {levels.shape}.")
    if traced:
        narrow = levels.astype(jnp.int32)  # which could wrap a huge entry into range
        return jnp.where(narrow.astype(levels.dtype) == levels, narrow, -1)
    if (stray := levels[(levels < 0) | (levels >= count)]).size:
        raise ValueError(f"levels must be from 0 to {count - 1}, but one is {stray[0]}.")
    return jax.device_put(levels.astype(np.int32))
