"""Boxes as (x1, y1, x2, y2): their check, and their overlap. All of it broadcasts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._shapes import checks

Corners = Sequence[Array]


def checked_boxes(name: str, boxes: Any) -> Array:
    """In float32 at least, since 16 bits hold few areas exactly, and float16 none past 65,504."""
    boxes = checks.real(name, boxes)
    if boxes.ndim < 2 or boxes.shape[-1] != 4:
        hint = " Write one box as (1, 4)." * (boxes.shape == (4,))
        raise ValueError(
            f"{name} must be (..., N, 4), as (x1, y1, x2, y2), but it is {boxes.shape}.{hint}"
        )
    return boxes


def iou(a: Corners, b: Corners) -> Array:
    return _share(*_intersection_and_union(a, b))


def generalized_iou(a: Corners, b: Corners) -> Array:
    """The IoU, less the share of the box around both that neither covers."""
    intersection, union = _intersection_and_union(a, b)
    hull = _area([*map(jnp.minimum, a[:2], b[:2]), *map(jnp.maximum, a[2:], b[2:])])
    return _share(intersection, union) - _share(hull - union, hull)


def _intersection_and_union(a: Corners, b: Corners) -> tuple[Array, Array]:
    intersection = _area([*map(jnp.maximum, a[:2], b[:2]), *map(jnp.minimum, a[2:], b[2:])])
    return intersection, _area(a) + _area(b) - intersection


def _area(box: Corners) -> Array:
    """An inverted box is empty. A side of zero has a slope, as in torch, so that it can grow."""
    x1, y1, x2, y2 = box
    width, height = (jnp.where(side < 0, 0, side) for side in (x2 - x1, y2 - y1))
    return width * height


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
