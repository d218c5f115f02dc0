"""Sampling in `jax.numpy`: the part that the XLA definitions of all sampling ops share."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import total

# XLA's GPU code for a reduction over gathers is many times slower than for additions. Past this
# many points, compiling the additions would take too long.
_MOST_ADDITIONS = 64


def sample(sampler: Sampler, x: Array, coordinates: Array, weights: Array | None) -> Array:
    """The weighted samples of one example, in float32 at least.

    Args:
      sampler: says where they fall.
      x: `(pixels, groups, depth)`.
      coordinates: `(queries, groups, points, rank)`.
      weights: `(queries, groups, points)`.

    Returns:
      `(queries, groups, points, depth)`.
    """
    arrays = [array for array in (x, coordinates, weights) if array is not None]
    dtype = jnp.float64 if any(a.dtype == jnp.float64 for a in arrays) else jnp.float32
    # Widened before the gather, so that its transpose sums in float32.
    x, coordinates = x.astype(dtype), coordinates.astype(dtype)
    query, group, point = (
        lax.broadcasted_iota(jnp.int32, coordinates.shape[:3], axis) for axis in range(3)
    )
    stencil = sampler.locate(query, point, jnp.unstack(lax.stop_gradient(coordinates), axis=-1))

    # Zeros with a derivative of one: they give autodiff the slopes that the kernels use.
    finite = jnp.where(jnp.isinf(coordinates), 0, coordinates)
    nudges = sampler.reorder(jnp.unstack(finite - lax.stop_gradient(finite), axis=-1))
    axes = [
        axis._replace(fraction=axis.fraction + axis.slope * nudge)
        for axis, nudge in zip(stencil.axes, nudges, strict=True)
    ]
    scale = 1.0 if weights is None else weights.astype(dtype)
    stencil = dataclasses.replace(stencil, axes=axes)
    coefficients = stencil.coefficients(scale)

    samples: Any = stencil.filling(sampler.fill)[..., None] if sampler.fill else 0
    for (pixel, inside), coefficient in zip(stencil.pixels(), coefficients, strict=True):
        rows = x.at[jnp.where(inside, pixel, sampler.pixels), group]
        values = rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        samples += values * coefficient[..., None]
    return samples


def sum_points(samples: Array) -> Array:
    """`(queries, groups, depth)`, from what `sample` returns."""
    few = samples.shape[2] <= _MOST_ADDITIONS
    return total(jnp.unstack(samples, axis=2)) if few else samples.sum(2)
