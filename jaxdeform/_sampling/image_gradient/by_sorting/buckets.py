"""What either sort gives: the samples in buckets, one for each cell of each image's group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic import memory, registers
from jaxdeform._mosaic.memory import masked
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler, coefficient
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, ravel, split_index


class Buckets(NamedTuple):
    """The samples in the order of their buckets: arrays outside a kernel, refs inside."""

    entries: Any  # (samples, words): each one's row in the layout, its weight and its fractions
    owners: Any  # (samples // segment,): the bucket of entry `(i + 1) * segment - 1`, or masked
    bounds: Any  # (images, cells, groups, 2): each bucket's first entry and its end

    @classmethod
    def types(cls, sampler: Sampler, points: Points, segment: int) -> "Buckets":
        images, _, groups, _ = points.shape
        return cls(
            Spec((points.count, entry_words(sampler)), jnp.int32),
            Spec((max(points.count // segment, 1),), jnp.int32),
            Spec((images, sampler.cells, groups, 2), jnp.int32),
        )

    def number(self, image: Array, cell: Array, group: Array) -> Array:
        return ravel((image, cell, group), self.bounds.shape[:3])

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

    def store_owner(self, valid: Array, index: Array, bucket: Array, segment: int) -> None:
        """Of an entry, if it is one of those that `owners` describes."""
        number, place = split_index(index, segment)
        memory.store(self.owners, number, bucket, where=valid & (place == segment - 1))


def entry_words(sampler: Sampler) -> int:
    return 2 + sampler.rank * (sampler.span > 1)


def entry_of(sample: Sample, layout: Layout, width: int) -> Array:
    """Its row is counted in vectors of `width`."""
    fractions = [axis.fraction for axis in sample.stencil.axes if sample.sampler.span > 1]
    numbers = registers.zeros() + sample.weight, *fractions
    bits = [lax.bitcast_convert_type(number, jnp.int32) for number in numbers]
    return registers.pack([layout.row(sample, width), *bits])


def scratch_per_sample(sampler: Sampler) -> int:
    """Bytes, at most: an entry, and the radix sort's key and value on both sides of it."""
    return 4 * (entry_words(sampler) + 4)
