"""Sampling in `jax.numpy`: the part that the XLA definitions of all sampling ops share."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._runtime.queries import Chunk, Scratch
from jaxdeform._sampling.sampler import Axis, Sampler, Stencil
from jaxdeform._shapes.indexing import total, within

# XLA's GPU code for a reduction over gathers is many times slower than for additions. Past this
# many points, compiling the additions would take too long.
_MOST_ADDITIONS = 64
# Each corner has lines of its own in `sample` and in the kernels, up to those of a tricubic sample.
MOST_UNROLLED_CORNERS = 64


def sample(
    sampler: Sampler, x: Array, chunk: Chunk, coordinates: Array, weights: Array | None
) -> Array:
    """The weighted samples of one example, in float32 at least.

    Args:
      sampler: says where they fall.
      x: `(pixels, groups, depth)`.
      chunk: which of the example's queries these are.
      coordinates: `(queries, groups, points, rank)`.
      weights: `(queries, groups, points)`.

    Returns:
      `(queries, groups, points, depth)`.
    """
    dtype = _wide_dtype(x, coordinates, weights)
    # Widened before the gather, so that its transpose sums in float32.
    x, coordinates = x.astype(dtype), coordinates.astype(dtype)
    query = lax.broadcast_in_dim(chunk.numbers, coordinates.shape[:3], (0,))
    group, point = (lax.broadcasted_iota(jnp.int32, query.shape, axis) for axis in (1, 2))
    stencil = locate(sampler, query, point, coordinates)
    if chunk.on_cpu:
        stencil = dataclasses.replace(stencil, axes=_stored(stencil.axes))
    coefficients = stencil.coefficients(1.0 if weights is None else weights.astype(dtype))

    pixels = [jnp.where(inside, pixel, sampler.pixels) for pixel, inside in stencil.pixels()]
    samples: Any = 0
    if chunk.on_cpu:
        samples = _as_one_product(x, pixels, group, coefficients)
    else:
        for pixel, coefficient in zip(pixels, coefficients, strict=True):
            samples += _read(x, pixel, group) * coefficient[..., None]
    return samples + stencil.filling(sampler.fill)[..., None] if sampler.fill else samples


def sample_by_rows(sampler: Sampler, x: Array, chunk: Chunk, coordinates: Array) -> Array:
    """`sample` of one group, with one point and no weights, for any number of corners.

    A query's corners are a row of an array, which grows axis by axis.
    """
    dtype = _wide_dtype(x, coordinates)
    coordinates = coordinates.reshape(-1, sampler.rank).astype(dtype)
    stencil = locate(sampler, chunk.numbers, chunk.numbers, coordinates)

    def grown(combine: Any, row: Array, steps: Array) -> Array:
        return lax.collapse(combine(row[:, :, None], steps[:, None]), 1)

    pixels = jnp.zeros_like(chunk.numbers)[:, None]
    inside, coefficients = pixels == 0, jnp.ones_like(pixels, dtype)
    for axis in stencil.axes:
        steps = axis.low[:, None] + lax.broadcasted_iota(jnp.int32, (1, sampler.span), 1)
        steps = stencil.fold(steps, axis.size) if stencil.fold else steps
        weights = jnp.stack(sampler.interpolation.weights(axis.fraction), 1)
        pixels = grown(jnp.add, pixels * axis.size, steps)
        inside = grown(jnp.logical_and, inside, within(steps, axis.size))
        coefficients = grown(jnp.multiply, coefficients, weights)
    corners = _read(x.astype(dtype), jnp.where(inside, pixels, sampler.pixels), 0)
    samples = jnp.einsum("qcd,qc->qd", corners, coefficients, precision=lax.Precision.HIGHEST)
    return samples + stencil.filling(sampler.fill)[:, None] if sampler.fill else samples


def locate(sampler: Sampler, query: Array, point: Array, coordinates: Array) -> Stencil:
    """`Sampler.locate` for `(..., rank)` coordinates, to which its fractions have derivatives."""
    stencil = sampler.locate(query, point, jnp.unstack(lax.stop_gradient(coordinates), axis=-1))

    # Zeros with a derivative of one: they give autodiff the slopes that the kernels use.
    finite = jnp.where(jnp.isinf(coordinates), 0, coordinates)
    nudges = sampler.reorder(jnp.unstack(finite - lax.stop_gradient(finite), axis=-1))
    axes = [
        axis._replace(fraction=axis.fraction + axis.slope * nudge)
        for axis, nudge in zip(stencil.axes, nudges, strict=True)
    ]
    return dataclasses.replace(stencil, axes=axes)


def scratch(sampler: Sampler, x: Array, coordinates: Array) -> Scratch:
    """For one query of `sample`. Each corner has an index and a coefficient, and on a CPU also the
    pixel and its gradient."""
    samples, corners = math.prod(coordinates.shape[1:3]), sampler.span**sampler.rank
    word = max(x.dtype.itemsize, 4)
    floats = corners * (2 * x.shape[-1] + 8), 2 * corners + 4
    return Scratch(*(samples * count * word for count in floats))


def sum_points(samples: Array) -> Array:
    """`(queries, groups, depth)`, from what `sample` returns."""
    few = samples.shape[2] <= _MOST_ADDITIONS
    return total(jnp.unstack(samples, axis=2)) if few else samples.sum(2)


def _wide_dtype(*arrays: Array | None) -> Any:
    is_double = any(array is not None and array.dtype == jnp.float64 for array in arrays)
    return jnp.float64 if is_double else jnp.float32


def _read(x: Array, pixel: Array, group: Array | int) -> Array:
    return x.at[pixel, group].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _stored(axes: Sequence[Axis]) -> list[Axis]:
    """The same axes. XLA's CPU code would find their fractions anew for each corner and channel,
    and it fuses across a barrier, but not across a loop."""
    fractions = lax.map(jnp.copy, jnp.stack([axis.fraction.ravel() for axis in axes]))
    pairs = zip(axes, jnp.unstack(fractions), strict=True)
    return [axis._replace(fraction=stored.reshape(axis.low.shape)) for axis, stored in pairs]


def _as_one_product(x: Array, pixels: list[Array], group: Array, factors: list[Array]) -> Array:
    """The sum over the corners, in the form whose gradient XLA's CPU code runs fastest."""
    pixel, factor = (jnp.stack([a.ravel() for a in each], 1) for each in (pixels, factors))
    values = _read(x, pixel, group.reshape(-1, 1))
    samples = jnp.einsum("scd,sc->sd", values, factor, precision=lax.Precision.HIGHEST)
    return samples.reshape(*group.shape, -1)


def values(sampler: Sampler, x: Array, chunk: Chunk, coordinates: Array) -> Array:
    """`sample` of one group, with one point and no weights, for a CPU and with no derivative.

    XLA makes all of this into one loop over the output, with little or no scratch.
    """
    dtype = _wide_dtype(x, coordinates)
    coordinates = coordinates.reshape(-1, sampler.rank).astype(dtype)
    stencil = sampler.locate(chunk.numbers, chunk.numbers, jnp.unstack(coordinates, axis=-1))
    rows = []
    for pixel, inside in stencil.pixels():
        row = x[:, 0].at[pixel].get(mode="clip", wrap_negative_indices=False).astype(dtype)
        rows.append(row if sampler.reads_only_inside else jnp.where(inside[:, None], row, 0))
    # Axis by axis: with a coefficient for each corner, XLA would store the fractions.
    for axis in reversed(stencil.axes):
        weights = sampler.interpolation.weights(axis.fraction[:, None])
        lines = (rows[first : first + sampler.span] for first in range(0, len(rows), sampler.span))
        rows = [total(map(operator.mul, line, weights)) for line in lines]
    (y,) = rows
    return y + stencil.filling(sampler.fill)[:, None] if sampler.fill else y


def values_scratch(sampler: Sampler) -> Scratch:
    """For one query of `values`. XLA may store each step's index and weight, but for linear
    samples it stores too little to be worth a loop."""
    size = 2 * 4 * sampler.rank * (sampler.span - 1) if sampler.span > 2 else 0
    return Scratch(size, size)
