"""Boxes as (x1, y1, x2, y2): their check, and their overlap, for XLA and for kernels."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import floats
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


def overlap_above(threshold: Array, a: Corners, b: Corners) -> Array:
    """Whether the IoU is above a threshold from 0 on. An empty union gives NaN, which is not."""
    intersection, union = intersection_and_union(a, b)
    return intersection / union > threshold


def intersection_and_union(a: Corners, b: Corners) -> tuple[Array, Array]:
    low, high = map(floats.at_least, a[:2], b[:2]), map(floats.at_most, a[2:], b[2:])
    intersection = area([*low, *high])
    return intersection, area(a) + area(b) - intersection


def area(box: Corners) -> Array:
    """An inverted box is empty. A side of zero has a slope, so that it can grow."""
    x1, y1, x2, y2 = box
    width, height = (jnp.where(side < 0, 0, side) for side in (x2 - x1, y2 - y1))
    return width * height
