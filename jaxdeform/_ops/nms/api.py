"""`nms`: its documentation, and the checks of its arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdeform._boxes import checked_boxes
from jaxdeform._ops.nms.op import Nms
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import is_int, plain


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: ArrayLike,
    *,
    max_outputs: int | None = None,
    classes: ArrayLike | None = None,
    score_threshold: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Visits boxes by falling score, and keeps each that overlaps no kept box too much.

    Among equal scores the lower index comes first. A box with a score of NaN or `-inf`, or with a
    NaN corner, is not kept and drops no other, so that is how to pad. There is no gradient.

    Args:
      boxes: `(..., N, 4)`, as (x1, y1, x2, y2).
      scores: `(..., N)`.
      iou_threshold: from 0 to 1. A box is dropped if its IoU with a kept box is above this.
      max_outputs: the length of the results, which is `N` by default. A short one saves time.
      classes: integers `(..., N)`. A box then drops only boxes of its own class.
      score_threshold: only a box whose score is above this is kept.
      implementation: as in `deform_conv`.

    Returns:
      `indices` and `valid`, both `(..., max_outputs)`. They are the kept boxes by falling score,
      and which of those entries are real. The other indices are 0.

    Example:
      >>> boxes = jnp.array([[0.0, 0, 4, 1], [1, 0, 5, 1], [2, 0, 6, 1]])
      >>> indices, valid = jd.nms(boxes, jnp.array([0.9, 0.8, 0.7]), 0.5)
      >>> indices.tolist(), valid.tolist()
      ([0, 2, 0], [True, True, False])
    """
    boxes, scores = checked_boxes("boxes", boxes), checks.real("scores", scores)
    labels = None if classes is None else checks.empty_as(classes, jnp.int32)
    if labels is not None and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"classes must be an array of integers, but its dtype is {labels.dtype}.")
    for name, array in {"scores": scores, "classes": labels}.items():
        if array is not None and array.shape != boxes.shape[:-1]:
            raise ValueError(
                f"{name} must have shape {boxes.shape[:-1]}, a number for each of boxes "
                f"{boxes.shape}, but its shape is {array.shape}."
            )
    iou_threshold = _threshold("iou_threshold", iou_threshold)
    if not isinstance(iou_threshold, Tracer) and not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, but it is {iou_threshold}.")
    least = None if score_threshold is None else _threshold("score_threshold", score_threshold)
    if max_outputs is not None:
        if not is_int(max_outputs := plain(max_outputs)) or max_outputs < 0:
            raise ValueError(f"max_outputs must be an int from 0 on, but it is {max_outputs!r}.")
        checks.addressable("The result", (*scores.shape[:-1], max_outputs))
    check_implementation(implementation)
    if max_outputs == 0:
        boxes, scores, labels = boxes[..., :0, :], scores[..., :0], None
    op, thresholds = Nms(max_outputs or boxes.shape[-2]), jax.device_put((iou_threshold, least))
    return _nms(op, implementation, boxes, scores, labels, *thresholds)


def _threshold(name: str, value: Any) -> Any:
    if not isinstance(value, Tracer):
        return checks.number(name, value, infinite=True)
    if value.shape:
        raise ValueError(f"{name} must be one number, but its shape is {value.shape}.")
    return value


@functools.partial(jax.jit, static_argnums=(0, 1))
def _nms(
    op: Nms,
    implementation: Implementation,
    boxes: Array,
    scores: Array,
    classes: Array | None,
    iou_threshold: Array,
    score_threshold: Array | None,
) -> tuple[Array, Array]:
    if score_threshold is not None:
        scores = jnp.where(scores > score_threshold, scores, -jnp.inf)
    threshold = jnp.full(scores.shape[:-1], iou_threshold, boxes.dtype)
    indices, valid = call(op, implementation, boxes.ndim - 2, boxes, scores, threshold, classes)
    return indices, valid
