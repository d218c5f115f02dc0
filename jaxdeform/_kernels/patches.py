"""An order of pixels in which a block of lanes covers a patch, and so reuses its L1 cache."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxdeform._indexing import Shape, cdiv, unravel
from jaxdeform._kernels.lanes import WARPGROUP


@dataclasses.dataclass(frozen=True)
class Patches:
    """Goes column by column through strips of `height` rows, which run on from image to image."""

    rows: int
    length: int
    height: int

    @classmethod
    def over(cls, images: int, image: Shape, height: int) -> "Patches":
        rows = images * math.prod(image[:-1])
        return cls(rows, image[-1], min(rows, height) if len(image) > 1 else 1)

    @property
    def size(self) -> int:
        """The pixels, and the few past the end that fill the last strip."""
        return cdiv(self.rows, self.height) * self.height * self.length

    def pixel(self, index: Array) -> Array:
        """The row-major index, through all images, of the `index`-th pixel in this order."""
        strip, column, row = unravel(index, (-1, self.length, self.height))
        return (strip * self.height + row) * self.length + column

    def reorder(self, array: Array) -> Array:
        """Outside a kernel, puts the first axis in this order, and fills it up with zeros."""
        array = jnp.pad(array, [(0, self.size - len(array))] + [(0, 0)] * (array.ndim - 1))
        strips = array.reshape(-1, self.height, self.length, *array.shape[1:])
        return strips.swapaxes(1, 2).reshape(array.shape)

    def deal(self, lane: Array, pixel_lanes: int) -> tuple[Array, Array]:
        """Splits a launch's lane into a pixel, and one of the `pixel_lanes` that each pixel has.

        A block takes the same cache line of channels from as many pixels as it can.
        """
        line, pixels = _block_shape(pixel_lanes)
        patch, part, index, within = unravel(lane, (-1, pixel_lanes // line, pixels, line))
        return self.pixel(patch * pixels + index), part * line + within

    def lanes_to_deal(self, pixel_lanes: int) -> int:
        _, pixels = _block_shape(pixel_lanes)
        return cdiv(self.size, pixels) * pixels * pixel_lanes


def _block_shape(pixel_lanes: int) -> tuple[int, int]:
    line = math.gcd(pixel_lanes, 8)
    return line, WARPGROUP // line
