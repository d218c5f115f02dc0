"""An order of pixels in which a block of lanes covers a patch, and so reuses its L1 cache."""

import dataclasses
import math

from jax import Array

from jaxdeform._indexing import Shape, cdiv, unravel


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
