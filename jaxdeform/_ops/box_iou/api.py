"""`box_iou`, which is plain `jax.numpy`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform._boxes import checked_boxes
from jaxdeform._ops.box_iou.reference import generalized_iou, iou
from jaxdeform._shapes import checks


def box_iou(a: ArrayLike, b: ArrayLike, *, generalized: bool = False) -> Array:
    """The intersection over union of each box in `a` with each box in `b`.

    Where the union is empty it is 0, with finite gradients. An inverted box is empty.

    Args:
      a: `(..., N, 4)`, as (x1, y1, x2, y2).
      b: `(..., M, 4)`. The batch axes of the two broadcast.
      generalized: whether to subtract the share of the box around both that neither covers. The
        result then runs from -1 to 1, and has a gradient even for boxes that are apart.

    Returns:
      `(..., N, M)`, in float32 at least.

    Example:
      >>> a, b = jnp.array([[0.0, 0, 2, 1]]), jnp.array([[0.0, 0, 1, 1], [3, 0, 4, 1]])
      >>> jd.box_iou(a, b).tolist(), jd.box_iou(a, b, generalized=True).tolist()
      ([[0.5, 0.0]], [[0.5, -0.25]])
    """
    a, b = checked_boxes("a", a), checked_boxes("b", b)
    batches = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    if not all(m == n or 1 in (m, n) for m, n in batches):
        raise ValueError(f"The batch axes of a {a.shape} and b {b.shape} must broadcast.")
    return _box_iou(a, b, checks.flag("generalized", generalized))


@functools.partial(jax.jit, static_argnums=2)
def _box_iou(a: Array, b: Array, generalized: bool) -> Array:
    dtype, rank = jnp.result_type(a, b), max(a.ndim, b.ndim)
    a, b = (lax.broadcast_to_rank(boxes.astype(dtype), rank) for boxes in (a, b))
    rows, columns = jnp.unstack(a[..., None, :], axis=-1), jnp.unstack(b[..., None, :, :], axis=-1)
    return (generalized_iou if generalized else iou)(rows, columns)
