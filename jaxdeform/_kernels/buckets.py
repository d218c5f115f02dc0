"""Sorts samples into buckets, one for each cell of each plane: an image's group of channels."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._indexing import split_index, unravel
from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Layout
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import only
from jaxdeform._sampler import Sampler

# Warpgroups a block, in kernels so short that starting their blocks would otherwise limit them.
LIGHT = 4
_FEW = 2**18
_SPARSE = 32


class Buckets(NamedTuple):
    """An entry for each sample, in the order of the buckets."""

    bucket: Any  # (entries,)
    row: Any  # (entries,): where the sample's row starts in the layout
    weight: Any  # (corners, entries)
    start: Any = None  # (buckets + 1,): each bucket's first entry

    def span(self, valid: Array, bucket: Array) -> tuple[Array, Array]:
        """Inside a kernel, a bucket's first entry and its length."""
        first, end = (lanes.take(self.start, bucket, shift=i, where=valid) for i in (0, 1))
        return first, end - first


@dataclasses.dataclass(frozen=True)
class Numbering:
    """The order of the buckets. Samples outside the image are in an extra cell, the last.

    Samples go into a stable sort by image and then by group, so the cell alone is key enough. If
    that takes 16 bits, a radix sort needs half the passes. Where the image's number fits in the
    key as well it goes first, which keeps the buckets of neighbouring pixels together.
    """

    images: int
    cells: int
    groups: int

    @classmethod
    def of(cls, sampler: Sampler, points: Points) -> "Numbering":
        return cls(points.shape[0], sampler.cells + 1, points.shape[2])

    @property
    def key_dtype(self) -> Any:
        return jnp.uint16 if self.cells <= 2**16 else jnp.uint32

    def key(self, image: Array, cell: Array) -> Array:
        return image * self.cells + cell if self._image_first else cell

    def bucket(self, image: Array, cell: Array, group: Array) -> Array:
        major = self.key(image, cell) if self._image_first else cell * self.images + image
        return major * self.groups + group

    def is_inside(self, bucket: Array) -> Array:
        if self._image_first:
            return unravel(bucket, (self.images, self.cells, self.groups))[1] < self.cells - 1
        return bucket < (self.cells - 1) * self.images * self.groups

    @property
    def _image_first(self) -> bool:
        return self.images * self.cells - 1 <= jnp.iinfo(self.key_dtype).max


def scratch_per_sample(sampler: Sampler) -> int:
    """Bytes: an entry, and the sort's key and value on both sides of it."""
    return 4 * (len(sampler.corners) + 6)


def sort_samples(sampler: Sampler, points: Points, layout: Layout, width: int) -> Buckets:
    """Samples keep their order within a bucket. Rows are counted in vectors of `width`."""
    images, queries, groups, taps = points.shape
    entries, numbering = points.count, Numbering.of(sampler, points)

    def read(points: Points, index: Array) -> tuple[Sample, Array]:
        image, group, query, point = unravel(index, (images, groups, queries, taps))
        sample = Sample.read(sampler, points, image, query, group, point)
        cell, inside = sample.stencil.cell()
        return sample, jnp.where(inside, cell, sampler.cells)

    def find_cells(lane: Array, points: Points, out: tuple[Ref, Ref]) -> None:
        sample, cell = read(points, lane)
        for ref, value in zip(out, (numbering.key(sample.image, cell), lane), strict=True):
            lanes.put(ref, lane, value, where=lane < entries)

    def write_entries(lane: Array, points: Points, order: Ref, out: Buckets) -> None:
        at = only(lane < entries, lane)
        sample, cell = read(points, lanes.take(order, at))
        lanes.put(out.bucket, at, numbering.bucket(sample.image, cell, sample.group))
        lanes.put(out.row, at, layout.row(sample, width))
        for corner, weight in enumerate(sample.weights()):
            lanes.put(out.weight, at, weight, shift=corner * entries)

    index = jax.ShapeDtypeStruct((entries,), jnp.int32)
    keys = jax.ShapeDtypeStruct((entries,), numbering.key_dtype)
    weight = jax.ShapeDtypeStruct((len(sampler.corners), entries), jnp.float32)
    run = functools.partial(lanes.run, lanes=entries, warpgroups=LIGHT)
    _, order = lax.sort(run(find_cells, (points,), (keys, index)), num_keys=1, is_stable=True)
    out = run(write_entries, (points, order), Buckets(index, index, weight))
    return out._replace(start=_starts(out.bucket, images * numbering.cells * groups))


def _starts(bucket: Array, last: int, step: int = 1) -> Array:
    """How many of the sorted entries come before bucket `step * i`, for each `i` up to `last`."""
    # Where there are many, a first search for a few of them spares the rest most of their steps.
    coarse = _starts(bucket, last // _SPARSE + 1, step * _SPARSE) if last > _FEW else None

    def find_starts(lane: Array, bucket: Ref, coarse: Ref, start: Ref) -> None:
        valid, low = lane <= last, lanes.zeros(dtype=jnp.int32)
        high = low + bucket.shape[0]
        if coarse is not None:
            near = split_index(lane, _SPARSE)[0]
            low, high = (lanes.take(coarse, near, shift=i, where=valid) for i in (0, 1))

        def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = state
            middle, searching = low + ((high - low) >> 1), low < high
            before = lanes.take(bucket, middle, where=searching) < lane * step
            return jnp.where(searching & before, middle + 1, low), jnp.where(before, high, middle)

        low, _ = lax.while_loop(lambda s: lanes.longest(s[1] - s[0]) > 0, halve, (low, high))
        lanes.put(start, lane, low, where=valid)

    start = jax.ShapeDtypeStruct((last + 1,), jnp.int32)
    return lanes.run(find_starts, (bucket, coarse), start, lanes=last + 1, warpgroups=LIGHT)
