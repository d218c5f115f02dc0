"""How a convolution is cut into products of tiles, and which ones the fused kernels take."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.lanes import Ref
from jaxdeform._shapes.indexing import cdiv, split_index

_MOST_FEATURES = 256  # the widest accumulator that `wgmma` has


@dataclasses.dataclass(frozen=True)
class Plan:
    """The convolution is independent parts. A step of a part is one tap of 64 channels.

    A part is a weight group, or as many narrow ones as fill a tile, along its matrix's diagonal.
    """

    taps: int
    parts: int
    merged: int  # weight groups in a part
    channels: int  # of a part
    features: int  # of a part
    one_group_a_step: bool  # whether a step's channels all have the same offsets

    @classmethod
    def of(cls, x: Array, kernel: Array) -> "Plan | None":
        """For an `(images, pixels, groups, depth)` input, or None if the kernels cannot take it."""
        *_, groups, depth = x.shape
        *window, inputs, features = kernel.shape
        weight_groups = groups * depth // inputs
        merged = 1 if weight_groups == 1 else tiles.SIZE // math.gcd(inputs, tiles.SIZE)
        parts, rest = divmod(weight_groups, merged)
        if (
            lanes.capability() != (9, 0)
            or x.dtype.itemsize != 2
            or depth % tiles.WIDTH
            or rest
            or features % (parts * tiles.WIDTH)
            or features > parts * _MOST_FEATURES
            # The zeros between merged groups would pass one offset group's NaN to the others.
            or (merged > 1 and depth % (merged * inputs))
        ):
            return None
        whole = groups == 1 or depth % tiles.SIZE == 0
        return cls(math.prod(window), parts, merged, merged * inputs, features // parts, whole)

    @property
    def chunks(self) -> int:
        return cdiv(self.channels, tiles.SIZE)

    @property
    def steps(self) -> int:
        return self.chunks * self.taps

    @property
    def span(self) -> int:
        """The features, rounded up to whole tiles."""
        return cdiv(self.features, tiles.SIZE) * tiles.SIZE

    @property
    def is_full(self) -> bool:
        """Whether the channels fill enough of their tiles to be worth gathering so."""
        return 8 * self.channels >= 5 * self.chunks * tiles.SIZE

    def locate(self, part: Array, step: Array) -> tuple[Array, Array]:
        """A step's chunk among all channels, and its tap. A step past the end gets no valid tap.

        Taps vary fastest, since they read much the same pixels.
        """
        chunk, tap = split_index(step, self.taps)
        return part * self.chunks + chunk, jnp.where(step < self.steps, tap, self.taps)

    def weights(self, matrix: Ref, part: Array, step: Array) -> Ref:
        """A step's tile of `matrix`."""
        return matrix.at[pl.ds((part * self.steps + step) * tiles.SIZE, tiles.SIZE)]

    def matrix(self, kernel: Array) -> Array:
        """`(parts * steps * 64, span)`."""
        kernel = kernel.reshape(self.taps, 1, kernel.shape[-2], self.parts, self.merged, -1)
        diagonal = jnp.eye(self.merged, dtype=bool).reshape(1, self.merged, 1, 1, self.merged, 1)
        kernel = jnp.where(diagonal, kernel, 0).reshape(self.taps, self.channels, self.parts, -1)
        spare = 0, self.chunks * tiles.SIZE - self.channels, 0, self.span - self.features
        kernel = jnp.pad(kernel, [(0, size) for size in spare])
        kernel = kernel.reshape(self.taps, self.chunks, tiles.SIZE, self.parts, self.span)
        return kernel.transpose(3, 1, 0, 2, 4).reshape(-1, self.span)
