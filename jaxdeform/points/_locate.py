"""The positions that an op reads, from the sampler that the op itself uses."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._ops.roi_align.bins import Bin
from jaxdeform._ops.roi_align.boxes import Binning
from jaxdeform._runtime.op import widen
from jaxdeform._sampling.positions import LevelSampler, WindowSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingPoints:
    """Where one call of a layer sampled, with `G` groups or heads of `K` points for each output.

    For `DeformRoIPool` an output is a box, and a group is one of its bins. The points are the bin's
    samples, or its centre alone if `sampling_ratio` is None. All are given on the finest map.

    Attributes:
      positions: `(..., *outputs, G, K, rank)`, as (y, x) in pixels of the map that a point reads.
      anchors: the same with offsets of zero: the regular taps, or attention's reference.
      weights: `(..., *outputs, G, K)`: the mask, or the weights of the sum. Ones without a mask.
      outputs: the size of the layer's output, attention's `(Q,)`, or the boxes' `(R,)`.
      sizes: for each of the `K` points, the size of its map. They differ only between levels.

    Example:
      >>> layer, x = jd.nnx.DeformConv(1, 1, (3, 3), rngs=nnx.Rngs(0)), jnp.ones((2, 2, 1))
      >>> (points,) = jd.points.collect(nnx.capture(layer, nnx.Intermediate)(x)[1]).values()
      >>> points.positions[0, 0, 0, :3].tolist(), f"{points.outside:.0%}"
      ([[-1.0, -1.0], [-1.0, 0.0], [-1.0, 1.0]], '56%')
    """

    positions: Array
    anchors: Array
    weights: Array
    outputs: Shape = dataclasses.field(metadata={"static": True})
    sizes: tuple[Shape, ...] = dataclasses.field(metadata={"static": True})

    @property
    def outside(self) -> Array:
        """The share of all points that lie beyond their map's edges, at -0.5 and size - 0.5."""
        sizes = lax.broadcast_to_rank(jnp.array(self.sizes), self.positions.ndim)
        inside = (self.positions >= -0.5) & (self.positions <= sizes - 0.5)
        return jnp.mean(~inside.all(axis=-1))


def in_windows(sampler: WindowSampler, offset: Array, weights: Array | None) -> SamplingPoints:
    window = sampler.window
    groups = offset.shape[-1] // (sampler.points * window.rank)
    shape = (*offset.shape[:-1], groups, sampler.points)
    offset = widen(offset).reshape(*shape, window.rank)
    return SamplingPoints(
        _positions(sampler, window.output, offset),
        _positions(sampler, window.output, jnp.zeros_like(offset)),
        jnp.ones(shape) if weights is None else widen(weights).reshape(shape),
        window.output,
        (window.image,) * sampler.points,
    )


def on_levels(
    sampler: LevelSampler, locations: Array, anchors: Array, weights: Array
) -> SamplingPoints:
    outputs, levels = locations.shape[-4:-3], zip(sampler.levels, sampler.points, strict=True)
    return SamplingPoints(
        _positions(sampler, outputs, locations),
        _positions(sampler, outputs, anchors),
        weights,
        outputs,
        tuple(level for level, count in levels for _ in range(count)),
    )


def in_bins(binning: Binning, boxes: Array, offset: Array, mask: Array | None) -> SamplingPoints:
    """Aligned bins cover the same part of the image on any map, so the finest can show them all."""
    scale, size = max(zip(binning.scales, binning.sizes, strict=True), key=lambda level: level[0])
    side = binning.sampling_ratio or 1  # a shape cannot follow the adaptive number
    finest = dataclasses.replace(binning, sizes=(size,), scales=(scale,), sampling_ratio=side)

    def samples(offset: Array | None) -> Array:
        bins = Bin.of(jnp.unstack(finest.table(boxes, None, offset)[..., None, :], axis=-1))
        places = jnp.indices((side, side)).reshape(2, -1)
        row, column = (lax.broadcast_to_rank(place, bins.weight.ndim) for place in places)
        positions = jnp.stack([bins.y.position(row), bins.x.position(column)], axis=-1)
        return jnp.where(jnp.isnan(bins.weight)[..., None], jnp.nan, positions)

    positions = samples(offset)
    shape = positions.shape[:-1]
    weights = jnp.ones(shape) * (1 if mask is None else mask.reshape(*shape[:-1], 1)) / side**2
    return SamplingPoints(positions, samples(None), weights, boxes.shape[-2:-1], (size,) * side**2)


def _positions(sampler: Sampler, outputs: Shape, coordinates: Array) -> Array:
    shape = coordinates.shape[:-1]
    query = jnp.broadcast_to(jnp.arange(math.prod(outputs)).reshape(*outputs, 1, 1), shape)
    point = jnp.broadcast_to(jnp.arange(shape[-1]), shape)
    axes = sampler.place(query, point, sampler.reorder(jnp.unstack(coordinates, axis=-1)))
    return jnp.stack([axis.low + axis.fraction for axis in axes], axis=-1)
