"""Sorts samples into buckets, one for each cell of each plane: an image's group of channels."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._indexing import Shape, ravel, unravel
from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Layout
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import only
from jaxdeform._sampler import Sampler

# Warpgroups a block, in kernels so short that starting their blocks would otherwise limit them.
LIGHT = 4


class Buckets(NamedTuple):
    """The samples in the order of their buckets: arrays outside a kernel, refs inside."""

    keys: Any  # (samples,)
    order: Any  # (samples,): each one's number before the sort
    entries: Any  # (samples, words): its row in the layout, its weight and its fractions
    spans: Any  # (images, cells, groups, 2): each bucket's first entry and its end

    def span(self, bucket: Array) -> tuple[Array, Array]:
        """A bucket's first entry and its length."""
        first, end = lanes.unpack(lanes.take(self.spans, bucket, 2))
        return first, end - first

    def entry(self, valid: Array, index: Array, corner: Array) -> tuple[Array, Array]:
        """Where a sample's row starts, and the share of it that goes to one corner."""
        row, *bits = lanes.unpack(lanes.take(self.entries, index, self.entries.shape[1], where=valid))
        weight, *fractions = (lax.bitcast_convert_type(b, jnp.float32) for b in bits)
        for bit, fraction in enumerate(reversed(fractions)):
            weight *= jnp.where(corner & (1 << bit) == 0, 1 - fraction, fraction)
        return only(valid, row), weight


@dataclasses.dataclass(frozen=True)
class Numbering:
    """The keys of the sort. Samples outside the image are in an extra cell, the last.

    Samples go into a stable sort by image and then by group, so the cell alone is key enough. If
    that takes 16 bits, a radix sort needs half the passes. Where the image's number fits in the
    key as well it goes first, which keeps the buckets of neighbouring pixels together.
    """

    shape: Shape  # of the samples before the sort: (images, groups, queries, points)
    cells: int

    @classmethod
    def of(cls, sampler: Sampler, points: Points) -> "Numbering":
        images, queries, groups, taps = points.shape
        return cls((images, groups, queries, taps), sampler.cells)

    @property
    def key_dtype(self) -> Any:
        return jnp.uint16 if self.cells < 2**16 else jnp.uint32

    def key(self, image: Array, cell: Array) -> Array:
        return image * self._image_step + cell

    def bucket(self, image: Array, cell: Array, group: Array) -> Array:
        return ravel((image, cell, group), (-1, self.cells, self.shape[1]))

    def bucket_at(self, keys: Ref, order: Ref, index: Array) -> Array:
        """The bucket of the `index`-th sample after the sort, or outside if it has none."""
        valid = (index >= 0) & (index < math.prod(self.shape))
        image, group, _, _ = unravel(lanes.take(order, index, where=valid), self.shape)
        cell = lanes.take(keys, index, where=valid).astype(jnp.int32) - image * self._image_step
        return only(valid & (cell < self.cells), self.bucket(image, cell, group))

    @property
    def _image_step(self) -> int:
        fits = self.shape[0] * (self.cells + 1) - 1 <= jnp.iinfo(self.key_dtype).max
        return self.cells + 1 if fits else 0


def scratch_per_sample(sampler: Sampler) -> int:
    """Bytes: an entry, and the sort's key and value on both sides of it."""
    return 4 * (2 + sampler.rank + 4)


def sort_samples(sampler: Sampler, points: Points, layout: Layout, width: int) -> Buckets:
    """Samples keep their order within a bucket. Rows are counted in vectors of `width`."""
    images, _, groups, _ = points.shape
    count, numbering = points.count, Numbering.of(sampler, points)

    def read(points: Points, index: Array) -> Sample:
        image, group, query, point = unravel(index, numbering.shape)
        return Sample.read(sampler, points, image, query, group, point)

    def find_cells(lane: Array, points: Points, out: tuple[Ref, Ref]) -> None:
        sample = read(points, lane)
        cell, inside = sample.stencil.cell()
        key = numbering.key(sample.image, jnp.where(inside, cell, sampler.cells))
        for ref, value in zip(out, (key, lane), strict=True):
            lanes.put(ref, lane, value, where=lane < count)

    def write_entries(lane: Array, points: Points, keys: Ref, order: Ref, out: Any) -> None:
        entries, spans = out
        sample = read(points, lanes.take(order, lane, where=lane < count))
        fractions = [axis.fraction for axis in sample.stencil.axes if sampler.linear]
        bits = [lax.bitcast_convert_type(n, jnp.int32) for n in (lanes.zeros() + sample.weight, *fractions)]
        lanes.put(entries, lane, lanes.pack([layout.row(sample, width), *bits]), where=lane < count)
        # One lane past the last sample closes the last bucket.
        before, bucket = (numbering.bucket_at(keys, order, lane + i) for i in (-1, 0))
        lanes.put(spans, 2 * bucket, lane, where=(bucket != before) & (bucket >= 0))
        lanes.put(spans, 2 * before + 1, lane, where=(bucket != before) & (before >= 0))

    run = functools.partial(lanes.run, lanes=count + 1, warpgroups=LIGHT)
    pairs = [jax.ShapeDtypeStruct((count,), dtype) for dtype in (numbering.key_dtype, jnp.int32)]
    keys, order = lax.sort(run(find_cells, (points,), pairs), num_keys=1, is_stable=True)
    entries = jax.ShapeDtypeStruct((count, 2 + sampler.rank * sampler.linear), jnp.int32)
    spans = lanes.Zeros((images, sampler.cells, groups, 2), jnp.int32)
    return Buckets(keys, order, *run(write_entries, (points, keys, order), (entries, spans)))
