"""How a convolution is cut into products of tiles."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdeform._mosaic import tiles
from jaxdeform._mosaic.tiles import LINE
from jaxdeform._shapes.indexing import cdiv, split_index


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The convolution is independent parts. A step of a part is one tap of a tile of channels.

    A tile is a cache line: 64 channels in 16 bits, or 32 in float32. A part is a weight group, or
    as many narrow ones as fill a tile, along its matrix's diagonal.
    """

    dtype: np.dtype
    taps: int
    corners: int  # of a sample
    parts: int
    merged: int  # weight groups in a part
    channels: int  # of a part
    features: int  # of a part
    vectors: int  # in a group of channels with the same offsets
    one_group_a_step: bool

    @property
    def width(self) -> int:
        return tiles.width(self.dtype)

    @property
    def tile(self) -> int:
        return LINE * self.width

    @property
    def channel_tiles(self) -> int:
        return cdiv(self.channels, self.tile)

    @property
    def fill(self) -> float:
        """The share of those tiles that is not padding."""
        return self.channels / (self.channel_tiles * self.tile)

    @property
    def steps(self) -> int:
        return self.channel_tiles * self.taps

    @property
    def padded_features(self) -> int:
        return cdiv(self.features, self.tile) * self.tile

    def locate(self, part: Array, step: Array) -> tuple[Array, Array]:
        """A step's tile among all channels, and its tap. A step past the end gets no valid tap.

        Taps vary fastest, since they read much the same pixels.
        """
        tile, tap = split_index(step, self.taps)
        return part * self.channel_tiles + tile, jnp.where(step < self.steps, tap, self.taps)

    def matrices(self, kernel: Array) -> Array:
        """The convolution's kernel as `(parts * steps, tile, padded_features)`."""
        kernel = kernel.reshape(self.taps, 1, kernel.shape[-2], self.parts, self.merged, -1)
        diagonal = jnp.eye(self.merged, dtype=bool).reshape(1, self.merged, 1, 1, self.merged, 1)
        kernel = jnp.where(diagonal, kernel, 0).reshape(self.taps, self.channels, self.parts, -1)
        count, features = self.channel_tiles, self.padded_features
        spare = 0, count * self.tile - self.channels, 0, features - self.features
        kernel = jnp.pad(kernel, [(0, size) for size in spare])
        kernel = kernel.reshape(self.taps, count, self.tile, self.parts, features)
        return kernel.transpose(3, 1, 0, 2, 4).reshape(-1, self.tile, features)


def rounded(kernel: Array) -> Array:
    """float32 to the nearest tf32, which the tensor cores would otherwise cut it down to."""
    return lax.reduce_precision(kernel, 8, 10) if kernel.dtype == jnp.float32 else kernel
