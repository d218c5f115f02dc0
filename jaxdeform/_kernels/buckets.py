"""Sorts samples into buckets, one for each cell of each plane: an image's group of channels."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Layout
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import only
from jaxdeform._sampling.sampler import Sampler, corner_weight
from jaxdeform._shapes.indexing import Index, Shape, ravel, split_index, unravel

# Warpgroups a block, in kernels so short that starting their blocks would otherwise limit them.
LIGHT = 4


class Buckets(NamedTuple):
    """The samples in the order of their buckets: arrays outside a kernel, refs inside."""

    entries: Any  # (samples, words): each one's row in the layout, its weight and its fractions
    owners: Any  # (samples // run,): the bucket of entry `i * run + run - 1`
    spans: Any  # (buckets, 2): each one's first entry and its end

    def span(self, bucket: Array) -> tuple[Array, Array]:
        """A bucket's first entry and its length."""
        first, end = lanes.unpack(lanes.take(self.spans, bucket, 2))
        return first, end - first

    def entry(
        self, valid: Array, index: Array, corners: Sequence[Index]
    ) -> tuple[Array, list[Array]]:
        """Where a sample's row starts, and the shares of it that go to these corners.

        Fractions, unlike four weights, fit in one read with the row.
        """
        words = lanes.take(self.entries, index, self.entries.shape[1], where=valid)
        row, *bits = lanes.unpack(words)
        weight, *fractions = (lax.bitcast_convert_type(b, jnp.float32) for b in bits)
        return only(valid, row), [corner_weight(corner, fractions, weight) for corner in corners]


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
    def buckets(self) -> int:
        return self.shape[0] * self.cells * self.shape[1]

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


def sort_samples(sampler: Sampler, points: Points, layout: Layout, width: int, run: int) -> Buckets:
    """Samples keep their order within a bucket. Rows are counted in vectors of `width`."""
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

    def write_entries(lane: Array, points: Points, keys: Ref, order: Ref, out: Buckets) -> None:
        valid = lane < count
        sample = read(points, lanes.take(order, lane, where=valid))
        fractions = [axis.fraction for axis in sample.stencil.axes if sampler.linear]
        numbers = lanes.zeros() + sample.weight, *fractions
        bits = [lax.bitcast_convert_type(number, jnp.int32) for number in numbers]
        lanes.put(out.entries, lane, lanes.pack([layout.row(sample, width), *bits]), where=valid)

        before, bucket = (numbering.bucket_at(keys, order, lane + i) for i in (-1, 0))
        slot, place = split_index(lane, run)
        lanes.put(out.owners, slot, bucket, where=valid & (place == run - 1))
        lanes.put(out.spans, 2 * bucket, lane, where=(bucket != before) & (bucket >= 0))
        lanes.put(out.spans, 2 * before + 1, lane, where=(bucket != before) & (before >= 0))

    # One lane past the last sample closes the last bucket.
    launch = functools.partial(lanes.run, lanes=count + 1, warpgroups=LIGHT)
    pairs = [jax.ShapeDtypeStruct((count,), dtype) for dtype in (numbering.key_dtype, jnp.int32)]
    pairs = launch(find_cells, (points,), pairs, turns=4)  # a lane has only one read to wait for
    keys, order = lax.sort(pairs, num_keys=1, is_stable=True)
    out = Buckets(
        jax.ShapeDtypeStruct((count, 2 + sampler.rank * sampler.linear), jnp.int32),
        jax.ShapeDtypeStruct((max(count // run, 1),), jnp.int32),
        lanes.Zeros((numbering.buckets, 2), jnp.int32),
    )
    return launch(write_entries, (points, keys, order), out)
