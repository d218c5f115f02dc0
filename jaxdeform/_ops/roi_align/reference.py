"""The XLA definition: every sample of every bin, added to its bin.

How many samples there are depends on the boxes. So they are numbered, bin after bin, and a loop
takes a batch of them at a time for as long as there are any.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

from jaxdeform._ops.roi_align.bins import COLUMNS, MOST_SAMPLES, Bin, MapSampler
from jaxdeform._runtime.op import widen
from jaxdeform._runtime.queries import Chunk
from jaxdeform._runtime.series import series
from jaxdeform._sampling.reference import sample
from jaxdeform._shapes.indexing import span_of, split_index, total

_NUMBERS_A_STEP = 2**19  # samples times channels, which bounds the scratch


def pool(table: Array, maps: Sequence[Array]) -> Array:
    """`(R, bins, C)`, from an example's table `(R, bins, COLUMNS)` and maps `(images, H, W, C)`."""
    shape, dtype = (*table.shape[:2], maps[0].shape[-1]), maps[0].dtype
    if table.shape[0] == 0:
        return jnp.zeros(shape, dtype)
    table = table.reshape(-1, COLUMNS)
    bins = Bin.of(jnp.unstack(lax.stop_gradient(table), axis=-1))
    _, levels = bins.image_and_level(len(maps))
    at_once = min_dim(table.shape[0], max_dim(_NUMBERS_A_STEP // shape[-1], 1))

    def sums(level: int, x: Array) -> Array:
        ends = _running_sum(jnp.where(levels == level, bins.y.length * bins.x.length, 0))
        term = functools.partial(_some_samples, MapSampler.of(x), len(maps), at_once)
        # A term indexes this as it comes, so XLA adds each step's gradient in place.
        pixels = widen(x).reshape(-1, 1, x.shape[-1])
        return series(term, -(-ends[-1] // at_once), ends, table, pixels)[0]

    # Samples are numbered in int32. Boxes with more of them give NaN, not a wrong number.
    count = jnp.sum(bins.y.length.astype(table.dtype) * bins.x.length.astype(table.dtype))
    weight = jnp.where(count <= MOST_SAMPLES, bins.weight, jnp.nan)[:, None]
    return (total(map(sums, range(len(maps)), maps)) * weight).astype(dtype).reshape(shape)


def _running_sum(counts: Array) -> Array:
    """`jnp.cumsum`, which here aborts JAX 0.11.2's CPU compiler in an export that includes CUDA."""
    (length,) = counts.shape
    return lax.reduce_window(counts, 0, lax.add, (length,), (1,), [(length - 1, 0)])


def _some_samples(
    sampler: MapSampler, levels: int, at_once: int, step: Array, ends: Array, table: Array, x: Array
) -> list[Array]:
    """Each bin's sum of one step's samples. `ends` counts the samples up to each bin's last."""
    numbers = step * at_once + lax.iota(jnp.int32, at_once)
    rows = span_of(ends, numbers)
    bins = Bin.of(jnp.unstack(table.at[rows].get(mode="fill", fill_value=0), axis=-1))
    place = numbers - ends.at[rows].get(mode="clip") + bins.y.length * bins.x.length
    i, j = split_index(place, jnp.maximum(bins.x.length, 1))
    positions = jnp.stack([bins.y.position(i), bins.x.position(j)], -1)
    positions = jnp.where((numbers < ends[-1])[:, None], positions, -2)

    images = Chunk(bins.image_and_level(levels)[0])
    samples = sample(sampler, x, images, positions[:, None, None], None)[:, 0, 0]
    zeros = jnp.zeros((table.shape[0], x.shape[-1]), samples.dtype)
    return [zeros.at[rows].add(samples, mode="drop", indices_are_sorted=True)]
