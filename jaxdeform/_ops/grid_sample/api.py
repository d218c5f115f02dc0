"""`grid_sample`: its documentation, and the checks of its arguments."""

import warnings
from typing import Literal, get_args

from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.grid_sample.op import GridSample
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._sampling.positions import GridSampler, PaddingMode
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import exceeds
from jaxdeform._shapes.indexing import Shape

Mode = Literal["bilinear", "nearest"]


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: Mode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool = False,
    implementation: Implementation = None,
    reproducible: bool = True,
) -> Array:
    """Reads an image, or a volume, at the positions in `grid`.

    Args:
      x: `(..., H, W, C)` or `(..., D, H, W, C)`.
      grid: `(..., *out, 2)` as (x, y), or `(..., *out, 3)` as (x, y, z), from -1 to 1. It has as
        many axes as `x`. Keep it in float32.
      mode: "bilinear", or "nearest", which rounds ties to even.
      padding_mode: what lies outside: "zeros", the nearest pixel ("border"), or a "reflection".
      align_corners: whether -1 and 1 are the outer pixels' centres, or their outer edges.
      implementation: it and `reproducible` are as in `deform_conv`.

    Returns:
      `(..., *out, C)`, in the dtype of `x`.

    Example:
      >>> x = jnp.array([[0.0, 1.0], [2.0, 3.0]])[..., None]
      >>> grid = jnp.array([[[0.0, 0.0], [1.0, -1.0]]])
      >>> jd.grid_sample(x, grid, align_corners=True).ravel().tolist()
      [1.5, 1.0]
    """
    x, grid = checks.floating("x", x), checks.floating("grid", grid)
    checks.one_of("mode", mode, get_args(Mode))
    checks.one_of("padding_mode", padding_mode, get_args(PaddingMode))
    check_implementation(implementation)
    if grid.shape[-1:] not in ((2,), (3,)):
        hint = checks.channels_first(grid.shape[-3:-2] == (2,) or grid.shape[-4:-3] == (3,))
        raise ValueError(
            f"grid must end in an axis of 2 or 3, but its shape is {grid.shape}.{hint}"
        )
    batch, image, _ = checks.image(x, grid.shape[-1])
    if grid.ndim != x.ndim or grid.shape[: len(batch)] != batch:
        raise ValueError(
            f"grid must have x's batch axes {batch}, then {len(image)} output axes, then the "
            f"coordinates. Got x {x.shape}, grid {grid.shape}."
        )
    checks.fine_enough("grid", grid, [size // 2 for size in image])
    if _looks_channels_first(x.shape[len(batch) :], grid.shape[len(batch) : -1]):
        warnings.warn(
            f"grid_sample reads x {x.shape} as an image of {image}.{checks.channels_first(True)}",
            stacklevel=2,
        )
    sampler = GridSampler((image,), "zeros", mode == "bilinear", padding_mode, bool(align_corners))
    return call(GridSample(sampler), implementation, len(batch), x, grid)[0]


def _looks_channels_first(x: Shape, output: Shape) -> bool:
    """Whether only that reading keeps the image's size, or makes sense of an axis of three.

    Images of up to four pixels along an axis are too small to tell.
    """
    large = all(exceeds(size, 4) for size in x[1:])
    return large and x[:-1] != output and (x[1:] == output or x[0] == 3)
