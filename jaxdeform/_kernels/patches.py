"""An order of pixels in which a block of lanes covers a patch, and so reuses its L1 cache."""

import dataclasses
import math

from jax import Array

from jaxdeform._kernels.lanes import WARPGROUP
from jaxdeform._shapes.indexing import Shape, cdiv, unravel


@dataclasses.dataclass(frozen=True)
class Patches:
    """Goes column by column through strips of `height` rows, which run on from image to image."""

    rows: int
    length: int
    height: int
    line: int  # the most lanes of a pixel that go together. Eight fill a cache line.

    @classmethod
    def over(cls, images: int, image: Shape, height: int, line: int = 8) -> "Patches":
        rows = images * math.prod(image[:-1])
        return cls(rows, image[-1], min(rows, height) if len(image) > 1 else 1, line)

    @property
    def size(self) -> int:
        """The pixels, and the few past the end that fill the last strip."""
        return cdiv(self.rows, self.height) * self.height * self.length

    def pixel(self, index: Array) -> Array:
        """The row-major index, through all images, of the `index`-th pixel in this order."""
        strip, column, row = unravel(index, (-1, self.length, self.height))
        return (strip * self.height + row) * self.length + column

    def deal(self, lane: Array, pixel_lanes: int) -> tuple[Array, Array]:
        """Splits a launch's lane into a pixel, and one of the `pixel_lanes` that each pixel has.

        A block takes the same line of channels from as many pixels as it can.
        """
        line, pixels = self._block_shape(pixel_lanes)
        patch, part, index, within = unravel(lane, (-1, pixel_lanes // line, pixels, line))
        return self.pixel(patch * pixels + index), part * line + within

    def lanes_to_deal(self, pixel_lanes: int) -> int:
        _, pixels = self._block_shape(pixel_lanes)
        return cdiv(self.size, pixels) * pixels * pixel_lanes

    def _block_shape(self, pixel_lanes: int) -> tuple[int, int]:
        line = math.gcd(pixel_lanes, self.line)
        return line, WARPGROUP // line
