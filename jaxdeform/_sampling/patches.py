"""An order of pixels in which a block covers a patch, and so reuses its L1 cache."""

import dataclasses
import math

from jax import Array

from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES
from jaxdeform._shapes.indexing import Shape, cdiv, unravel


@dataclasses.dataclass(frozen=True)
class Patches:
    """Goes down and then along strips of `height` image rows, which run on from image to image."""

    rows: int
    length: int
    height: int
    lanes: int  # the most threads of one pixel that are neighbours

    @classmethod
    def over(
        cls, images: int, image: Shape, height: int, lanes: int = CACHE_LINE_LANES
    ) -> "Patches":
        rows = images * math.prod(image[:-1])
        return cls(rows, image[-1], min(rows, height) if len(image) > 1 else 1, lanes)

    @property
    def size(self) -> int:
        """The pixels, and the few past the end that fill the last strip."""
        return cdiv(self.rows, self.height) * self.height * self.length

    def pixel(self, index: Array) -> Array:
        """The row-major index, through all images, of the `index`-th pixel in this order."""
        strip, along, down = unravel(index, (-1, self.length, self.height))
        return (strip * self.height + down) * self.length + along

    def threads(self, each: int) -> int:
        """The size of a grid in which a pixel has `each` threads."""
        _, pixels = self._block_shape(each)
        return cdiv(self.size, pixels) * pixels * each

    def pixel_and_thread(self, thread: Array, each: int) -> tuple[Array, Array]:
        """The pixel of a thread in such a grid, and which of that pixel's threads it is.

        A block takes the same few channels from as many pixels as it can.
        """
        lanes, pixels = self._block_shape(each)
        patch, slab, index, lane = unravel(thread, (-1, each // lanes, pixels, lanes))
        return self.pixel(patch * pixels + index), slab * lanes + lane

    def _block_shape(self, each: int) -> tuple[int, int]:
        lanes = math.gcd(each, self.lanes)
        return lanes, WARPGROUP // lanes
