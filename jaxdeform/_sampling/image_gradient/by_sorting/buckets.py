"""Sorts samples into buckets, one for each cell of each image's group of channels.

    points  (images, queries, groups, points), each with coordinates and a weight
    result  `Buckets`

One kernel writes each sample's cell, XLA sorts by that, and a second kernel writes out what the
samples' corners will need, in the new order. In both, a thread owns a sample, and a block has
nothing in common.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic import grid, memory, registers
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler, coefficient
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, Shape, ravel, split_index, unravel


@dataclasses.dataclass(frozen=True)
class Sort:
    key_dtype: str
    warpgroups: int
    samples_per_thread: int


class Buckets(NamedTuple):
    """The samples in the order of their buckets: arrays outside a kernel, refs inside."""

    entries: Any  # (samples, words): each one's row in the layout, its weight and its fractions
    owners: Any  # (samples // segment,): the bucket of entry `(i + 1) * segment - 1`
    bounds: Any  # (buckets, 2): each one's first entry and its end

    def extent(self, bucket: Array) -> tuple[Array, Array]:
        """A bucket's first entry and its length."""
        first, end = registers.unpack(memory.load(self.bounds, bucket, 2))
        return first, end - first

    def entry(
        self, valid: Array, index: Array, corners: Sequence[Index]
    ) -> tuple[Array, list[Array]]:
        """Where a sample's row starts, and its coefficients at these corners.

        Fractions, unlike four coefficients, fit in one load with the row.
        """
        words = memory.load(self.entries, index, self.entries.shape[1], where=valid)
        row, *bits = registers.unpack(words)
        weight, *fractions = (lax.bitcast_convert_type(b, jnp.float32) for b in bits)
        return masked(row, valid), [coefficient(corner, fractions, weight) for corner in corners]


@dataclasses.dataclass(frozen=True)
class Keys:
    """The keys of the sort. Samples outside the image are in an extra cell, the last.

    Samples go into a stable sort by image and then by group, so the cell alone is key enough. Where
    the image's number fits in the key as well it goes first, which keeps the buckets of
    neighbouring pixels together.
    """

    shape: Shape  # of the samples before the sort: (images, groups, queries, points)
    cells: int
    dtype: str

    @classmethod
    def of(cls, config: Sort, sampler: Sampler, points: Points) -> "Keys":
        images, queries, groups, taps = points.shape
        return cls((images, groups, queries, taps), sampler.cells, config.key_dtype)

    @property
    def buckets(self) -> int:
        return self.shape[0] * self.cells * self.shape[1]

    def key(self, image: Array, cell: Array) -> Array:
        return image * self._image_stride + cell

    def bucket(self, image: Array, cell: Array, group: Array) -> Array:
        return ravel((image, cell, group), (-1, self.cells, self.shape[1]))

    def bucket_at(self, keys: Ref, order: Ref, index: Array) -> Array:
        """The bucket of the `index`-th sample after the sort, masked if it has none."""
        valid = (index >= 0) & (index < math.prod(self.shape))
        image, group, _, _ = unravel(memory.load(order, index, where=valid), self.shape)
        cell = memory.load(keys, index, where=valid).astype(jnp.int32) - image * self._image_stride
        inside = valid & (cell < self.cells)
        return masked(self.bucket(image, cell, group), inside)

    @property
    def _image_stride(self) -> int:
        fits = self.shape[0] * (self.cells + 1) - 1 <= jnp.iinfo(self.dtype).max
        return self.cells + 1 if fits else 0


def scratch_per_sample(sampler: Sampler) -> int:
    """Bytes: an entry, and the sort's key and value on both sides of it."""
    entry_words, sort_words = 2 + sampler.rank, 4
    return 4 * (entry_words + sort_words)


def sort_samples(
    config: Sort, sampler: Sampler, points: Points, layout: Layout, width: int, segment: int
) -> Buckets:
    """Samples keep their order within a bucket. Rows are counted in vectors of `width`."""
    count, keys = points.count, Keys.of(config, sampler, points)

    def sample_at(points: Points, index: Array) -> Sample:
        image, group, query, point = unravel(index, keys.shape)
        return Sample.at(sampler, points, image, query, group, point)

    def find_cells(thread: Array, points: Points, out: tuple[Ref, Ref]) -> None:
        sample = sample_at(points, thread)
        cell, inside = sample.stencil.cell()
        key = keys.key(sample.image, jnp.where(inside, cell, sampler.cells))
        for ref, value in zip(out, (key, thread), strict=True):
            memory.store(ref, thread, value, where=thread < count)

    def write_entries(thread: Array, points: Points, cells: Ref, order: Ref, out: Buckets) -> None:
        valid = thread < count
        sample = sample_at(points, memory.load(order, thread, where=valid))
        fractions = [axis.fraction for axis in sample.stencil.axes if sampler.span > 1]
        numbers = registers.zeros() + sample.weight, *fractions
        bits = [lax.bitcast_convert_type(number, jnp.int32) for number in numbers]
        entry = registers.pack([layout.row(sample, width), *bits])
        memory.store(out.entries, thread, entry, where=valid)

        before, bucket = (keys.bucket_at(cells, order, thread + i) for i in (-1, 0))
        number, place = split_index(thread, segment)
        memory.store(out.owners, number, bucket, where=valid & (place == segment - 1))
        memory.store(out.bounds, 2 * bucket, thread, where=(bucket != before) & (bucket >= 0))
        memory.store(out.bounds, 2 * before + 1, thread, where=(bucket != before) & (before >= 0))

    # One thread past the last sample closes the last bucket.
    run = functools.partial(grid.run, threads=count + 1, warpgroups=config.warpgroups)
    pairs = [jax.ShapeDtypeStruct((count,), dtype) for dtype in (keys.dtype, "int32")]
    pairs = run(find_cells, (points,), pairs, items_per_thread=config.samples_per_thread)
    cells, order = lax.sort(pairs, num_keys=1, is_stable=True)
    out = Buckets(
        jax.ShapeDtypeStruct((count, 2 + sampler.rank * (sampler.span > 1)), jnp.int32),
        jax.ShapeDtypeStruct((max(count // segment, 1),), jnp.int32),
        jnp.zeros((keys.buckets, 2), jnp.int32),
    )
    return run(write_entries, (points, cells, order), out)
