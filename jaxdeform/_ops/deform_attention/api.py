"""`deform_attention`: its documentation, and the checks of its arguments."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.deform_attention.op import DeformAttention
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks

Method = Literal["bilinear", "discrete"]


def deform_attention(
    value: ArrayLike,
    level_shapes: Sequence[Sequence[int]],
    locations: ArrayLike,
    weights: ArrayLike,
    *,
    points: Sequence[int] | None = None,
    method: Method | Literal["default"] = "bilinear",
    border: Border = "zeros",
    implementation: Implementation = None,
) -> Array:
    """Each query's head takes a weighted sum of `P` samples from each of `L` feature maps.

    Args:
      value: `(..., sum of H * W, heads, depth)`, the levels one after another.
      level_shapes: each level's (H, W), as ints, or an array that is not traced.
      locations: `(..., Q, heads, L, P, 2)`, as (x, y) from 0 to 1. Keep them in float32.
      weights: `(..., Q, heads, L, P)`. No softmax is applied.
      points: a number of points for each level. `L, P` are then one axis, level after level.
      method: "discrete" reads pixel `trunc(location * size + 0.5)`, clamped to the level, and
        gives the locations no gradient. "default" is transformers' name for "bilinear".
      border: it and the other options are as in `deform_conv`.

    Returns:
      `(..., Q, heads * depth)`, in the dtype of `value`.

    Example:
      >>> value = jnp.array([0.0, 1.0, 2.0, 3.0]).reshape(4, 1, 1)
      >>> centre, weights = jnp.full((1, 1, 1, 1, 2), 0.5), jnp.ones((1, 1, 1, 1))
      >>> jd.deform_attention(value, [(2, 2)], centre, weights).tolist()
      [[1.5]]
    """
    value, levels = checks.floating("value", value), checks.level_shapes(level_shapes)
    locations = checks.floating("locations", locations)
    weights = checks.floating("weights", weights)
    method = "bilinear" if method == "default" else method
    checks.one_of("method", method, get_args(Method))
    checks.one_of("border", border, get_args(Border))
    check_implementation(implementation)

    pixels = sum(map(math.prod, levels))
    if value.ndim < 3 or value.shape[-3] != pixels or 0 in value.shape[-2:]:
        raise ValueError(
            f"value must be (..., {pixels}, heads, depth) for level_shapes {levels}, but its shape "
            f"is {value.shape}."
        )
    batch, heads = value.shape[:-3], value.shape[-2]
    if points is None:
        each = max(locations.shape[-2], 1) if locations.ndim > 1 else 1
        counts, tail = (each,) * len(levels), [heads, len(levels), each, 2]
    else:
        counts = checks.level_points("points", points, len(levels))
        tail = [heads, sum(counts), 2]
    if locations.shape[: len(batch)] != batch or list(locations.shape[len(batch) + 1 :]) != tail:
        expected = ", ".join(map(str, [*batch, "queries", *tail]))
        raise ValueError(
            f"locations must have shape ({expected}), but its shape is {locations.shape}. Got "
            f"value {value.shape}, {len(levels)} levels and points={points}."
        )
    if weights.shape != locations.shape[:-1]:
        raise ValueError(
            f"weights must have shape {locations.shape[:-1]}, a number for each location, but its "
            f"shape is {weights.shape}."
        )
    checks.fine_enough("locations", locations, [size for level in levels for size in level])
    sampler = LevelSampler.of(levels, border, method, counts)
    op = DeformAttention(sampler)
    return call(op, implementation, len(batch), value, locations, weights)[0]
