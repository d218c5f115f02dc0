"""Boxes are (centre x, centre y, width, height), as fractions of the image's sides."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Targets(NamedTuple):
    """The objects in a batch of images. Each image's real ones come first, and then padding."""

    labels: Array  # (batch, objects)
    boxes: Array  # (batch, objects, 4)
    real: Array  # (batch, objects)


class Predictions(NamedTuple):
    logits: Array  # (..., batch, queries, classes)
    boxes: Array  # (..., batch, queries, 4)


def to_corners(boxes: Array) -> Array:
    centre, size = jnp.split(boxes, 2, -1)
    return jnp.concatenate([centre - size / 2, centre + size / 2], -1)


def from_corners(corners: Array) -> Array:
    low, high = jnp.split(corners, 2, -1)
    return jnp.concatenate([(low + high) / 2, high - low], -1)


def logit(x: Array) -> Array:
    """The inverse of the sigmoid, kept finite at 0 and 1."""
    return jnp.log(jnp.maximum(x, 1e-5) / jnp.maximum(1 - x, 1e-5))
