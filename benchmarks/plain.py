"""Bilinear sampling as a careful user would write it in `jax.numpy`, for the peers."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array


def bilinear(x: Array, base: tuple[Any, Any], shift: Array, factor: Any) -> Array:
    """Samples `(N, H, W, G, D)` at whole `base` plus `shift`, which is `(N, ..., G, K, 2)`.

    It gathers from float32: the gradient of a 16-bit gather is a scatter several times slower.
    """
    images, height, width, groups, _ = x.shape
    x, shift = x.astype(jnp.float32), shift.astype(jnp.float32)
    image = jnp.arange(images).reshape(-1, *[1] * (shift.ndim - 2))
    group = jnp.arange(groups)[:, None]
    floor = jnp.floor(shift)
    down, right = jnp.unstack(shift - floor, axis=-1)
    top, left = (b + f for b, f in zip(base, jnp.unstack(floor.astype(int), axis=-1), strict=True))
    terms = []
    for (row, row_share), (column, column_share) in itertools.product(
        [(top, 1 - down), (top + 1, down)], [(left, 1 - right), (left + 1, right)]
    ):
        near_row, near_column = row.clip(0, height - 1), column.clip(0, width - 1)
        share = row_share * column_share * factor * ((row == near_row) & (column == near_column))
        values = x.at[image, near_row, near_column, group].get(mode="promise_in_bounds")
        terms.append(values * share[..., None])
    return sum(terms[1:], terms[0])


def window_samples(x: Array, offset: Array, mask: Array, size: int, stride: int) -> Array:
    """`(N, H, W, G, K, D)` in float32, for a square window that is padded by half its size."""
    places, taps = offset.shape[:3], size * size
    mask = mask.reshape(*places, -1, taps)
    row, column, _, tap = jnp.ogrid[: places[1], : places[2], :1, :taps]
    base = row * stride + tap // size - size // 2, column * stride + tap % size - size // 2
    x = x.reshape(*x.shape[:3], mask.shape[3], -1)
    return bilinear(x, base, offset.reshape(*mask.shape, 2), mask)
