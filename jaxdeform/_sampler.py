"""Linear sampling: corners, border rules and slopes, for every op that samples.

All of it is elementwise, so the XLA definitions and the kernels run the same lines. An op brings
a `Sampler`, which says where its samples fall.
"""

import abc
import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._indexing import Index, Shape, every, ravel, unravel
from jaxdeform._window import Window

Border = Literal["zeros", "mmcv", "caffe"]

# Outside every image, yet small enough that adding a pixel's index cannot overflow an int32.
_FAR = 1e9


class Axis(NamedTuple):
    """Where a sample falls along one axis: `fraction` of the way from pixel `low` to the next."""

    low: Array
    fraction: Array
    slope: Array | float  # of the fraction, to the coordinate that the op was given
    size: Index


def split(position: Array) -> tuple[Array, Array]:
    """The floor, as an int32, and the rest. NaN gives a floor far outside and a rest of NaN."""
    position = jnp.minimum(jnp.maximum(position, -_FAR), _FAR)
    whole = jnp.where(position == position, position, _FAR).astype(jnp.int32)
    whole = jnp.where(whole.astype(position.dtype) > position, whole - 1, whole)
    return whole, position - whole.astype(position.dtype)


@dataclasses.dataclass(frozen=True)
class Stencil:
    """The corners around a sample. Lists run over `corners`."""

    axes: Sequence[Axis]
    corners: Sequence[Shape]
    live: Any  # False where the sample reads nothing at all

    def pixels(self) -> list[tuple[Array, Array]]:
        """Each corner's flat pixel index, and whether it is to be read."""
        sizes = [axis.size for axis in self.axes]
        low = ravel([axis.low for axis in self.axes], sizes)
        return [(low + ravel(corner, sizes), self._inside(corner)) for corner in self.corners]

    def weights(self, scale: Any = 1.0) -> list[Array]:
        return self._products(scale, [(1 - axis.fraction, axis.fraction) for axis in self.axes])

    def slopes(self, along: int, scale: Any = 1.0) -> list[Array]:
        """The derivatives of `weights` to one coordinate."""
        factors: list[Any] = [(1 - axis.fraction, axis.fraction) for axis in self.axes]
        factors[along] = (-self.axes[along].slope, self.axes[along].slope)
        return self._products(scale, factors)

    def cell(self) -> tuple[Array, Array]:
        """The flat index of the gap between pixels that holds the sample, and whether any does.

        An axis of `size` pixels has `size + 1` cells; pixel `i` lies between `i` and `i + 1`.
        """
        inside = [(axis.low >= -1) & (axis.low < axis.size) for axis in self.axes]
        cell = ravel([axis.low + 1 for axis in self.axes], [axis.size + 1 for axis in self.axes])
        return cell, every([self.live, *inside])

    def _inside(self, corner: Shape) -> Array:
        steps = zip(self.axes, corner, strict=True)
        return every(
            [self.live, *((a.low >= -step) & (a.low < a.size - step) for a, step in steps)]
        )

    def _products(self, scale: Any, factors: Sequence[Any]) -> list[Array]:
        return [math.prod(map(operator.getitem, factors, c), start=scale) for c in self.corners]


@dataclasses.dataclass(frozen=True)
class Sampler(abc.ABC):
    """Turns an op's coordinates into stencils on an `image`."""

    image: Shape
    border: Border

    @abc.abstractmethod
    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        """Where the `point`-th sample of a flat output position falls."""

    @property
    def corners(self) -> list[Shape]:
        return list(itertools.product((0, 1), repeat=len(self.image)))

    @property
    def pixels(self) -> int:
        return math.prod(self.image)

    @property
    def cells(self) -> int:
        return math.prod(size + 1 for size in self.image)

    def locate(self, query: Array, point: Array, coordinates: Sequence[Array]) -> Stencil:
        """`place`, with the border rule applied."""
        axes, live = self.place(query, point, coordinates), True
        if self.border == "mmcv":
            live = every([(axis.low != -1) | (axis.fraction != 0) for axis in axes])
        elif self.border == "caffe":
            live = every([axis.low >= 0 for axis in axes])
            axes = [_hold_last_pixel(axis) for axis in axes]
        return Stencil(axes, self.corners, live)

    def cells_around(self, pixel: Array) -> list[tuple[Array, Array]]:
        """The cells that touch a pixel, each with the number of the corner that the pixel is.

        They are ordered by the parity of their coordinates, so that neighbouring pixels, which
        share cells, come to each one at the same time.
        """
        rank, place = len(self.image), unravel(pixel, self.image)
        cells = []
        for parity in self.corners:
            corner = [(index + bit) & 1 for index, bit in zip(place, parity, strict=True)]
            cell = [index + 1 - step for index, step in zip(place, corner, strict=True)]
            cells.append((ravel(cell, [n + 1 for n in self.image]), ravel(corner, (2,) * rank)))
        return cells

    def sample(self, x: Array, coordinates: Array, weights: Array | None) -> Array:
        """The XLA definition, in float32 at least.

        Args:
          x: `(pixels, groups, depth)`.
          coordinates: `(queries, groups, points, rank)`.
          weights: `(queries, groups, points)`.

        Returns:
          `(queries, groups, points, depth)`.
        """
        dtype = jnp.result_type(jnp.float32, x, coordinates, *[weights] * (weights is not None))
        # Widened before the gather, so that its transpose sums in float32.
        x, coordinates = x.astype(dtype), coordinates.astype(dtype)
        query, group, point = (
            lax.broadcasted_iota(jnp.int32, coordinates.shape[:3], axis) for axis in range(3)
        )
        stencil = self.locate(query, point, jnp.unstack(lax.stop_gradient(coordinates), axis=-1))

        # Zeros with a derivative of one: they give autodiff the slopes that the kernels use.
        finite = jnp.where(jnp.isfinite(coordinates), coordinates, 0)
        nudges = jnp.unstack(finite - lax.stop_gradient(finite), axis=-1)
        axes = [
            axis._replace(fraction=axis.fraction + axis.slope * nudge)
            for axis, nudge in zip(stencil.axes, nudges, strict=True)
        ]
        scale = 1.0 if weights is None else weights.astype(dtype)
        shares = dataclasses.replace(stencil, axes=axes).weights(scale)

        total: Any = 0
        for (pixel, inside), share in zip(stencil.pixels(), shares, strict=True):
            rows = x.at[jnp.where(inside, pixel, self.pixels), group]
            values = rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            total += values * share[..., None]
        return total


@dataclasses.dataclass(frozen=True)
class WindowSampler(Sampler):
    """Coordinates are offsets in pixels from the taps of a sliding window."""

    window: Window

    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        outputs, taps = unravel(query, self.window.output), unravel(point, self.window.size)
        axes = []
        for axis, offset in enumerate(coordinates):
            # Split before adding the pixel's index, which would cost the fraction its low bits.
            whole, fraction = split(offset)
            low = whole + self.window.position(axis, outputs[axis], taps[axis])
            axes.append(Axis(low, fraction, 1.0, self.image[axis]))
        return axes


def _hold_last_pixel(axis: Axis) -> Axis:
    slope = (axis.low != axis.size - 1).astype(axis.fraction.dtype)
    return axis._replace(fraction=axis.fraction * slope, slope=axis.slope * slope)
