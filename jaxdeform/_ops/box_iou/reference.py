"""The two measures of overlap, with finite gradients everywhere. Both broadcast."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._boxes import Corners, area, intersection_and_union


def iou(a: Corners, b: Corners) -> Array:
    return _share(*intersection_and_union(a, b))


def generalized_iou(a: Corners, b: Corners) -> Array:
    """The IoU, less the share of the box around both that neither covers."""
    intersection, union = intersection_and_union(a, b)
    hull = area([*map(jnp.minimum, a[:2], b[:2]), *map(jnp.maximum, a[2:], b[2:])])
    return _share(intersection, union) - _share(hull - union, hull)


def _share(part: Array, whole: Array) -> Array:
    """`part / whole`, and zero where the whole is empty."""
    empty = whole == 0
    return jnp.where(empty, 0, _quotient(part, jnp.where(empty, 1, whole)))


@jax.custom_jvp
def _quotient(part: Array, whole: Array) -> Array:
    """JAX's own derivative squares the divisor, which overflows for a tiny box."""
    return part / whole


@_quotient.defjvp
def _quotient_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (part, whole), (dpart, dwhole) = primals, tangents
    quotient = _quotient(part, whole)
    return quotient, (dpart - quotient * dwhole) / whole
