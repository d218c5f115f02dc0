"""`affine_grid`, which is plain `jax.numpy`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxdeform._runtime.op import widen
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import image_size


def affine_grid(theta: ArrayLike, size: Sequence[int], *, align_corners: bool = False) -> Array:
    """A grid for `grid_sample`: each output pixel's own coordinates, under an affine map.

    Args:
      theta: `(..., 2, 3)`, which multiplies (x, y, 1), or `(..., 3, 4)` for (x, y, z, 1).
      size: the output's `(H, W)` or `(D, H, W)`. An axis of one pixel has the coordinate 0.
      align_corners: as for the `grid_sample` that is to take the grid.

    Returns:
      `(..., *size, 2)` or `(..., *size, 3)`, in float32 at least.

    Example:
      >>> shift = jnp.array([[1.0, 0.0, 0.25], [0.0, 1.0, 0.0]])
      >>> jd.affine_grid(shift, (1, 2)).tolist()
      [[[-0.25, 0.0], [0.75, 0.0]]]
    """
    theta = checks.floating("theta", theta)
    if theta.shape[-2:] not in ((2, 3), (3, 4)):
        raise ValueError(f"theta must end in (2, 3) or (3, 4), but its shape is {theta.shape}.")
    rank, given = theta.shape[-2], plain(size)
    if isinstance(given, tuple) and len(given) != rank:
        hint = " Leave out torch's batch and channels." * (len(given) == rank + 2)
        raise ValueError(
            f"size must have {rank} spatial axes for theta {theta.shape}, but it is {given}.{hint}"
        )
    size = image_size("size", given)
    checks.addressable("The grid", (*theta.shape[:-2], *size, rank))
    return _affine_grid(theta, size, checks.flag("align_corners", align_corners))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _affine_grid(theta: Array, size: Shape, align_corners: bool) -> Array:
    """Term by term, since a GPU would round a matrix product's operands to ten bits."""
    first = theta.ndim - 2
    *columns, grid = jnp.unstack(widen(theta), axis=-1)
    spatial = range(first, first + len(size))
    grid = jnp.expand_dims(grid, spatial)
    for axis, length, column in zip(spatial, size, reversed(columns), strict=True):
        shape = [length if a == axis else 1 for a in range(grid.ndim)]
        pixel = lax.broadcasted_iota(grid.dtype, shape, axis)
        coordinate = (2 * pixel - (length - 1)) / max_dim(length - align_corners, 1)
        grid += coordinate * jnp.expand_dims(column, spatial)
    return grid
