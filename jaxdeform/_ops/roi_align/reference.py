"""The XLA definition: every sample of every bin, added to its bin.

How many samples there are depends on the boxes. So they are numbered, bin after bin, and a loop
takes a step's worth of them at a time for as long as there are any.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._ops.roi_align.bins import COLUMNS, MOST_SAMPLES, Bin, MapSampler
from jaxdeform._runtime.op import widen
from jaxdeform._runtime.series import series
from jaxdeform._sampling.reference import locate
from jaxdeform._shapes.indexing import span_of, split_index, total


class Steps(NamedTuple):
    """How the loop runs, which changes only the order of the additions."""

    samples: int  # in each
    on_cpu: bool = False


def pool(samplers: Sequence[MapSampler], steps: Steps, table: Array, *maps: Array) -> Array:
    """`(R, bins, C)`, from an example's table `(R, bins, COLUMNS)` and maps `(pixels, C)`."""
    shape, dtype = (*table.shape[:2], maps[0].shape[-1]), maps[0].dtype
    if table.shape[0] == 0:
        return jnp.zeros(shape, dtype)
    table = table.reshape(-1, COLUMNS)
    bins = Bin.of(jnp.unstack(lax.stop_gradient(table), axis=-1))
    _, levels = bins.image_and_level(len(maps))
    sums: list[Array] = []
    for level, (sampler, x) in enumerate(zip(samplers, maps, strict=True)):
        ends = _running_sum(jnp.where(levels == level, bins.y.length * bins.x.length, 0))
        term = functools.partial(_some_samples, sampler, len(maps), steps)
        # A term indexes its map as it comes, so XLA adds each step's gradient in place.
        sums = series(term, -(-ends[-1] // steps.samples), ends, table, widen(x), start=sums)

    # Samples are numbered in int32. Boxes with more of them give NaN, not a wrong number.
    count = jnp.sum(bins.y.length.astype(table.dtype) * bins.x.length.astype(table.dtype))
    weight = jnp.where(count <= MOST_SAMPLES, bins.weight, jnp.nan)[:, None]
    return (sums[0] * weight).astype(dtype).reshape(shape)


def _running_sum(counts: Array) -> Array:
    """`jnp.cumsum`, which here aborts JAX 0.11.2's CPU compiler in an export that includes CUDA."""
    (length,) = counts.shape
    return lax.reduce_window(counts, 0, lax.add, (length,), (1,), [(length - 1, 0)])


def _some_samples(
    sampler: MapSampler, levels: int, steps: Steps, step: Array, ends: Array, table: Array, x: Array
) -> list[Array]:
    """Each bin's sum of one step's samples. `ends` counts the samples up to each bin's last."""
    numbers = step * steps.samples + lax.iota(jnp.int32, steps.samples)
    rows = span_of(ends, numbers, unroll=not steps.on_cpu)
    bins = Bin.of(jnp.unstack(table.at[rows].get(mode="fill", fill_value=0), axis=-1))
    place = numbers - ends.at[rows].get(mode="clip") + bins.y.length * bins.x.length
    i, j = split_index(place, jnp.maximum(bins.x.length, 1))
    positions = jnp.stack([bins.y.position(i), bins.x.position(j)], -1)
    positions = jnp.where((numbers < ends[-1])[:, None], positions, -2)

    images, _ = bins.image_and_level(levels)
    stencil = locate(sampler, images, jnp.zeros_like(images), positions)
    # One gather for all corners: XLA would give each further one's gradient a copy of the map.
    corners = jnp.stack([jnp.where(inside, at, sampler.pixels) for at, inside in stencil.pixels()])
    values = x.at[corners].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    samples = total(jnp.unstack(values * jnp.stack(stencil.coefficients())[..., None]))
    zeros = jnp.zeros((table.shape[0], x.shape[-1]), samples.dtype)
    return [zeros.at[rows].add(samples, mode="drop", indices_are_sorted=True)]
