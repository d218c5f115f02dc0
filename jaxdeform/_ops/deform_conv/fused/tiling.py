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
    """The convolution is independent bundles. A step of a bundle is one tap of a slab of channels.

    A slab is a cache line: 64 channels in 16 bits, or 32 in float32. A bundle is a weight group, or
    as many narrow ones as fill a slab, along its matrix's diagonal.
    """

    dtype: np.dtype
    taps: int
    corners: int  # of a sample
    bundles: int
    merged: int  # weight groups in a bundle
    channels: int  # of a bundle
    features: int  # of a bundle
    vectors: int  # in a group of channels with the same offsets
    one_group_a_step: bool
    in_pairs: bool  # whether corners are blended in bfloat16, two numbers at a time, or in float32

    @property
    def width(self) -> int:
        return tiles.width(self.dtype)

    @property
    def slab(self) -> int:
        return LINE * self.width

    @property
    def slabs(self) -> int:
        return cdiv(self.channels, self.slab)

    @property
    def fill(self) -> float:
        """The share of those slabs that is not padding."""
        return self.channels / (self.slabs * self.slab)

    @property
    def steps(self) -> int:
        return self.slabs * self.taps

    @property
    def padded_features(self) -> int:
        return cdiv(self.features, self.slab) * self.slab

    def locate(self, bundle: Array, step: Array) -> tuple[Array, Array]:
        """A step's slab among all channels, and its tap. A step past the end gets no valid tap.

        Taps vary fastest, since they read much the same pixels.
        """
        slab, tap = split_index(step, self.taps)
        return bundle * self.slabs + slab, jnp.where(step < self.steps, tap, self.taps)

    def matrices(self, kernel: Array) -> Array:
        """The convolution's kernel as `(bundles * steps, slab, padded_features)`."""
        kernel = kernel.reshape(self.taps, 1, kernel.shape[-2], self.bundles, self.merged, -1)
        diagonal = jnp.eye(self.merged, dtype=bool).reshape(1, self.merged, 1, 1, self.merged, 1)
        kernel = jnp.where(diagonal, kernel, 0).reshape(self.taps, self.channels, self.bundles, -1)
        count, features = self.slabs, self.padded_features
        spare = 0, count * self.slab - self.channels, 0, features - self.features
        kernel = jnp.pad(kernel, [(0, size) for size in spare])
        kernel = kernel.reshape(self.taps, count, self.slab, self.bundles, features)
        return kernel.transpose(3, 1, 0, 2, 4).reshape(-1, self.slab, features)


def rounded(kernel: Array) -> Array:
    """float32 to the nearest tf32, which the tensor cores would otherwise cut it down to."""
    return lax.reduce_precision(kernel, 8, 10) if kernel.dtype == jnp.float32 else kernel
