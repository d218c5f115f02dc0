"""What lies around one image: a constant, its border, its reflection, or its far side."""

import dataclasses
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.sampler import Axis, Sampler
from jaxdeform._shapes.indexing import Shape

PaddingMode = Literal["zeros", "border", "reflection", "wrap"]


@dataclasses.dataclass(frozen=True)
class PaddedSampler(Sampler):
    padding_mode: PaddingMode
    align_corners: bool  # whether a reflection turns at the outer pixels' centres, or their edges
    _: dataclasses.KW_ONLY
    fill_value: float = 0.0
    margin: int = 0  # of padding that is written out, and counted in `levels`

    op_name: ClassVar[str]

    @property
    def image(self) -> Shape:
        return tuple(size - 2 * self.margin for size in self.levels[0])

    @property
    def fill(self) -> float:
        return self.fill_value

    def fold(self, index: Array, size: Any) -> Array:
        if self.padding_mode == "wrap":
            return modulo(index, size)
        if self.padding_mode == "reflection":
            index = modulo(index, self.period(size))
            index = jnp.where(index < size, index, self.mirror(size) - index)
        return jnp.clip(index, 0, size - 1)

    def unfolded(self) -> Self:
        margin = self.span - 1 if self.folds else 0
        padded = tuple(size + 2 * margin for size in self.levels[0])
        return dataclasses.replace(self, levels=(padded,), margin=margin)

    def fold_gradient(self, padded: Array) -> Array:
        """From the `(images, pixels, 1, depth)` gradient to that image, the gradient to this."""
        mirror = "reflect" if self.align_corners else "symmetric"
        mode = {"border": "edge", "reflection": mirror, "wrap": "wrap"}[self.padding_mode]
        margins = [(0, 0), *[(self.span - 1,) * 2] * self.rank, (0, 0)]
        image = Spec((len(padded), *self.levels[0], padded.shape[-1]), padded.dtype)

        def pad(x: Array) -> Array:
            return jnp.pad(x, margins, mode).reshape(padded.shape)

        return jax.linear_transpose(pad, image)(padded)[0]

    def reflect(self, axis: Axis) -> Axis:
        """To within a pixel of the image."""
        low, size = modulo(axis.low, self.period(axis.size)), axis.size
        kept, rest = low < size - self.align_corners, 1 - axis.fraction
        whole = rest == 1
        mirrored = self.mirror(size) - low - (~whole).astype(low.dtype)
        return Axis(
            jnp.where(kept, low, mirrored),
            jnp.where(kept, axis.fraction, jnp.where(whole, 0, rest)),
            jnp.where(kept, axis.slope, -axis.slope).astype(rest.dtype),
            size,
        )

    def period(self, size: Any) -> Any:
        return 2 * max_dim(size - self.align_corners, 1)

    def mirror(self, size: Any) -> Any:
        """A position past the image and its reflection add up to this."""
        return self.period(size) - (not self.align_corners)


def modulo(index: Array, size: Any) -> Array:
    rest = lax.rem(index, jnp.asarray(size, index.dtype))
    return jnp.where(rest < 0, rest + size, rest)
