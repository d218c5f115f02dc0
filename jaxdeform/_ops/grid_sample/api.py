"""`grid_sample`, `warp` and `splat`: their documentation, and the checks of their arguments."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.grid_sample import broadcasting
from jaxdeform._ops.grid_sample.fill import checked_fill
from jaxdeform._ops.grid_sample.positions import GridSampler
from jaxdeform._ops.grid_sample.splat import Splat
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._sampling.interpolation import CUBIC, LINEAR, NEAREST
from jaxdeform._sampling.labels import sample_labels
from jaxdeform._sampling.padding import PaddingMode
from jaxdeform._sampling.resample import Resample, add_fill
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array, exceeds
from jaxdeform._shapes.indexing import Shape

Mode = Literal["bilinear", "nearest", "bicubic"]
_MODES = {"bilinear": LINEAR, "nearest": NEAREST, "bicubic": CUBIC}


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: Mode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool = False,
    implementation: Implementation = None,
    fill_value: ArrayLike | Sequence[float] = 0,
    normalized: bool = True,
) -> Array:
    """Reads an image, or a volume, at the positions in `grid`.

    Args:
      x: `(..., H, W, C)` or `(..., D, H, W, C)`. For "nearest" it may hold integers or booleans.
      grid: `(..., *out, 2)` as (x, y), or `(..., *out, 3)` as (x, y, z). It starts with the batch
        axes of `x`, where a size of one in either broadcasts. `out` is any shape, such as the
        length of a list of points. Keep it in float32.
      mode: "bilinear", "bicubic", or "nearest", which rounds ties to even.
      padding_mode: what lies outside: "zeros", the nearest pixel ("border"), a "reflection", or
        the far side of the image ("wrap").
      align_corners: whether -1 and 1 are the outer pixels' centres, or their outer edges. A
        reflection turns there too.
      implementation: as in `deform_conv`.
      fill_value: what lies outside in place of "zeros": a number, or one for each channel. It may
        be traced, and then has a gradient.
      normalized: whether the grid runs from -1 to 1. If not, it is in pixels.

    Returns:
      `(..., *out, C)`, in the dtype of `x`.

    Example:
      >>> x = jnp.array([[0.0, 1.0], [2.0, 3.0]])[..., None]
      >>> points = jnp.array([[0.0, 0.0], [1.0, -1.0]])
      >>> jd.grid_sample(x, points, align_corners=True).ravel().tolist()
      [1.5, 1.0]
    """
    x, grid = _image(x, mode), checks.floating("grid", grid)
    batch, image = _batch_and_image("grid", x, grid)
    if normalized := checks.flag("normalized", normalized):
        checks.fine_enough("grid", grid, [size // 2 for size in image])
    else:
        checks.fine_enough("grid", grid, image)
    output = grid.shape[len(batch) : -1]
    if len(output) == len(image) and _looks_channels_first(x.shape[len(batch) :], output):
        warnings.warn(
            f"grid_sample reads x {x.shape} as an image of {image}.{checks.channels_first(True)}",
            stacklevel=2,
        )
    aligned = checks.flag("align_corners", align_corners)
    rule: Any = aligned, "normalized" if normalized else "pixels"
    return _resample(x, grid, image, mode, padding_mode, fill_value, implementation, *rule)


def warp(
    x: ArrayLike,
    flow: ArrayLike,
    *,
    mode: Mode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    fill_value: ArrayLike | Sequence[float] = 0,
    implementation: Implementation = None,
) -> Array:
    """Reads an image, or a volume, at each pixel's own position plus `flow`.

    It builds no grid, so a small flow is exact on a large image.

    Args:
      x: `(..., H, W, C)` or `(..., D, H, W, C)`.
      flow: `(..., H, W, 2)` as (dx, dy), or `(..., D, H, W, 3)` as (dx, dy, dz), in pixels. A batch
        axis of size one, in either array, broadcasts.
      mode: it and the rest are as in `grid_sample`. A reflection turns at the image's edge.

    Returns:
      `(..., H, W, C)` or `(..., D, H, W, C)`, in the dtype of `x`.

    Example:
      >>> x = jnp.array([[10.0, 20.0, 40.0]])[..., None]
      >>> jd.warp(x, jnp.zeros((1, 3, 2)).at[..., 0].set(0.5), padding_mode="wrap").ravel().tolist()
      [15.0, 30.0, 25.0]
    """
    x, flow = _image(x, mode), checks.floating("flow", flow)
    image = _image_under(flow, x)
    return _resample(x, flow, image, mode, padding_mode, fill_value, implementation, False, "flow")


def splat(x: ArrayLike, flow: ArrayLike, *, implementation: Implementation = None) -> Array:
    """Moves each pixel by `flow`, and adds it to the pixels around where it lands.

    This is forward warping, and the transpose of `warp`. The weights are bilinear. What lands
    outside is dropped, and so is a pixel whose flow is NaN.

    Args:
      x: `(..., H, W, C)` or `(..., D, H, W, C)`.
      flow: as in `warp`. It says where each pixel goes, not where it comes from.
      implementation: as in `deform_conv`.

    Returns:
      `(..., H, W, C)` or `(..., D, H, W, C)`, in the dtype of `x`.

    Example:
      >>> x = jnp.array([[10.0, 20.0, 40.0]])[..., None]
      >>> jd.splat(x, jnp.zeros((1, 3, 2)).at[..., 0].set(0.5)).ravel().tolist()
      [5.0, 15.0, 30.0]
    """
    x, flow = checks.floating("x", x), checks.floating("flow", flow)
    check_implementation(implementation)
    return _splat(Splat(_image_under(flow, x)), implementation, x, flow)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _splat(op: Splat, implementation: Implementation, x: Array, flow: Array) -> Array:
    batch_axes = x.ndim - len(op.image) - 1
    y = call(op, implementation, batch_axes, *broadcasting.copied(batch_axes, x, flow))[0]
    return y.astype(x.dtype)


def _resample(
    x: Array,
    grid: Array,
    image: Shape,
    mode: Mode,
    padding_mode: PaddingMode,
    fill_value: Any,
    implementation: Implementation,
    align_corners: bool,
    units: Any,
) -> Array:
    checks.one_of("padding_mode", padding_mode, get_args(PaddingMode))
    check_implementation(implementation)
    fill = checked_fill(fill_value, x, padding_mode)
    sampler = GridSampler((image,), "zeros", _MODES[mode], padding_mode, align_corners, units)
    if isinstance(fill, float):  # which the kernels add themselves
        sampler, fill = dataclasses.replace(sampler, fill_value=fill), None
    return _sample(sampler, implementation, x, grid, fill)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sample(
    sampler: GridSampler, implementation: Implementation, x: Array, grid: Array, fill: Any
) -> Array:
    sample = functools.partial(broadcasting.sample, Resample(sampler), implementation, grid=grid)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return sample_labels(sample, x, fill)
    y = sample(x)
    return y if fill is None else add_fill(sampler, y, grid, fill, x.ndim - sampler.rank - 1)


def _image(x: ArrayLike, mode: Mode) -> Array:
    checks.one_of("mode", mode, get_args(Mode))
    x = x if x is None else as_array(x)
    if x is None or not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)):
        return checks.floating("x", x)
    if mode != "nearest":
        raise TypeError(
            f'x must be a floating-point array for mode="{mode}", but its dtype is {x.dtype}. '
            'Convert it, or for labels pass mode="nearest".'
        )
    return x


def _batch_and_image(name: str, x: Array, grid: Array) -> tuple[Shape, Shape]:
    if grid.shape[-1:] not in ((2,), (3,)):
        hint = checks.channels_first(grid.shape[-3:-2] == (2,) or grid.shape[-4:-3] == (3,))
        raise ValueError(
            f"{name} must end in an axis of 2 or 3, but its shape is {grid.shape}.{hint}"
        )
    batch, image, _ = checks.image(x, grid.shape[-1])
    pairs = zip(batch, grid.shape, strict=False)
    if grid.ndim <= len(batch) or not all(a == b or 1 in (a, b) for a, b in pairs):
        raise ValueError(
            f"{name} must have x's batch axes {batch}, any of which may be 1 in either, then the "
            f"output's axes, then the coordinates. Got x {x.shape}, {name} {grid.shape}."
        )
    return batch, image


def _image_under(flow: Array, x: Array) -> Shape:
    batch, image = _batch_and_image("flow", x, flow)
    if flow.shape[len(batch) : -1] != image:
        hint = checks.channels_first(flow.shape[len(batch) : -1] == x.shape[len(batch) + 1 :])
        raise ValueError(
            f"flow must have x's batch axes, its size {image}, and then the coordinates. "
            f"Got x {x.shape}, flow {flow.shape}.{hint}"
        )
    return image


def _looks_channels_first(x: Shape, output: Shape) -> bool:
    """Whether only that reading keeps the image's size, or makes sense of an axis of three.

    Images of up to four pixels along an axis are too small to tell.
    """
    large = all(exceeds(size, 4) for size in x[1:])
    return large and x[:-1] != output and (x[1:] == output or x[0] == 3)
