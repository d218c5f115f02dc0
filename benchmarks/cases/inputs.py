"""Random inputs, as functions that are traced, so that the device makes them."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

Spread = Literal["usual", "zero", "sigma 8", "uniform", "one pixel"]
# Interpolation's slope jumps at a pixel. This far from one, all who keep positions in float32 agree
# on the side that a sample is on, so their gradients can be held to a tight tolerance.
_MARGIN = 1 / 16


def normal(seed: int, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def uniform(seed: int, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(jax.random.key(seed), shape)


def along_last(values: Any, like: Array) -> Array:
    """`values` in float32, with as many axes as `like`."""
    return jax.lax.broadcast_to_rank(jnp.asarray(values, jnp.float32), like.ndim)


def pixels(size: tuple[int, ...]) -> Array:
    """`(*size, rank)`: each pixel's own position, last axis first, as (x, y)."""
    return jnp.stack(jnp.indices(size, jnp.float32)[::-1], -1)


def pixel_centres(levels: tuple[tuple[int, int], ...]) -> Array:
    """`(all pixels, 2)`, as (x, y) from 0 to 1."""
    return jnp.concatenate(
        [(pixels(level).reshape(-1, 2) + 0.5) / jnp.array([level[::-1]]) for level in levels]
    )


def moved(spread: Spread, start: Array, size: Any) -> Array:
    """Where samples go, in pixels, that would be at `start` in an image of `size`."""
    size = along_last(size, start)
    if spread == "zero":
        return start
    if spread == "one pixel":
        return jnp.broadcast_to(size // 2 + 0.5, start.shape)
    if spread == "uniform":
        positions = uniform(1, start.shape) * size
    else:
        positions = start + normal(1, start.shape, "float32", {"usual": 2, "sigma 8": 8}[spread])
    floor = jnp.floor(positions)
    return floor + jnp.clip(positions - floor, _MARGIN, 1 - _MARGIN)


def window_offsets(
    spread: Spread, x: tuple[int, ...], groups: int, size: int = 3, stride: int = 1
) -> Array:
    """`(N, *out, G * K * 2)`, for a square window that is padded by half its size."""
    places = x[0], *(-(-length // stride) for length in x[1:3])
    _, row, column, _, down, right = jnp.indices((*places, groups, size, size), jnp.float32)
    start = jnp.stack([row * stride + down, column * stride + right], -1) - size // 2
    return (moved(spread, start, x[1:3]) - start).reshape(*places, -1)
