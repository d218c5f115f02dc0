"""Sampling: corners, border rules and slopes, for every op that samples.

All of it is elementwise, so the XLA definitions and the kernels run the same lines. An op brings
a `Sampler` of its own, which says where its samples fall.
"""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import floats
from jaxdeform._sampling.interpolation import Interpolation
from jaxdeform._shapes.forms import exceeds
from jaxdeform._shapes.indexing import (
    Index,
    Shape,
    every,
    ravel,
    starts,
    total,
    within,
)
from jaxdeform._shapes.window import LONGEST_AXIS

Border = Literal["zeros", "mmcv", "caffe"]

# Outside every image, yet small enough that adding a pixel's index cannot overflow an int32.
FAR = 1e9


class Axis(NamedTuple):
    """Where a sample falls along one axis: `fraction` of the way from one pixel to the next."""

    low: Array  # the first pixel that it reads
    fraction: Array
    slope: Array | float  # of the fraction, to the coordinate that the op was given
    size: Index


def bounded(position: Array) -> Array:
    """Brings huge and infinite positions to where arithmetic on them is safe. NaN stays NaN.

    Bound each product before adding to it. Otherwise one compiler fuses the two and another does
    not, and a position next to a pixel's edge falls into different cells.
    """
    return floats.clip(position, -FAR, FAR)


def split(position: Array) -> tuple[Array, Array]:
    """A `bounded` position's floor, as an int32, and the rest. NaN gives a floor far outside."""
    whole = jnp.where(position == position, position, FAR).astype(jnp.int32)
    whole = jnp.where(whole.astype(position.dtype) > position, whole - 1, whole)
    return whole, position - whole.astype(position.dtype)


@dataclasses.dataclass(frozen=True)
class Stencil:
    """The corners around a sample. Lists run over `corners`."""

    axes: Sequence[Axis]
    interpolation: Interpolation
    live: Any  # False where the sample reads nothing at all
    first_pixel: Index  # of the sample's level
    fold: Callable[[Array, Any], Array] | None  # from a corner's index, and a size, to one inside

    @property
    def corners(self) -> list[Shape]:
        return _corners(self.interpolation.span, len(self.axes))

    def pixels(self) -> list[tuple[Array, Array]]:
        """Each corner's flat pixel index, and whether it is to be read."""
        sizes = [axis.size for axis in self.axes]
        if self.fold:
            steps = range(self.interpolation.span)
            indices = [[self.fold(axis.low + i, axis.size) for i in steps] for axis in self.axes]
            known = every(axis.fraction == axis.fraction for axis in self.axes)
            return [(ravel(place, sizes), known) for place in itertools.product(*indices)]
        low = self.first_pixel + ravel([axis.low for axis in self.axes], sizes)
        return [(low + ravel(corner, sizes), self._inside(corner)) for corner in self.corners]

    def coefficients(self, scale: Any = 1.0) -> list[Array]:
        """What each corner is multiplied by."""
        return _products(scale, self._weights())

    def slopes(self, along: int, scale: Any = 1.0) -> list[Array]:
        """The derivatives of `coefficients` to one coordinate."""
        factors = self._weights()
        factors[along] = self._slopes(along)
        return _products(scale, factors)

    def filling(self, fill: float) -> Array:
        """What the corners outside add by reading `fill`. Those with no weight add no NaN."""
        outside: Any = 1 - math.prod(map(_share_inside, self.axes, self._weights()))
        if math.isfinite(fill):
            return fill * outside
        return jnp.where(outside != 0, fill, 0).astype(outside.dtype)

    def filling_slope(self, fill: float, along: int) -> Array:
        """The derivative of `filling`, for a finite `fill`."""
        shares = list(map(_share_inside, self.axes, self._weights()))
        shares[along] = _share_inside(self.axes[along], self._slopes(along), whole=0)
        return math.prod(shares, start=-fill)  # type: ignore[return-value]

    def _inside(self, corner: Shape) -> Array:
        steps = zip(self.axes, corner, strict=True)
        return every(
            [self.live, *((a.low >= -step) & (a.low < a.size - step) for a, step in steps)]
        )

    def _weights(self) -> list[list[Any]]:
        return [self.interpolation.weights(axis.fraction) for axis in self.axes]

    def _slopes(self, along: int) -> list[Any]:
        return self.interpolation.slopes(self.axes[along].fraction, self.axes[along].slope)


@dataclasses.dataclass(frozen=True)
class Sampler(abc.ABC):
    """Turns an op's coordinates into stencils on some images, which lie one after another."""

    levels: tuple[Shape, ...]  # the images' sizes
    border: Border
    interpolation: Interpolation

    # Whether an op's coordinates are (x, y), the reverse of the order of the axes.
    x_first: ClassVar[bool] = False

    def __post_init__(self) -> None:
        sizes = itertools.chain(*self.levels)
        if exceeds(self.cells, 2**31 - 1) or any(exceeds(size, LONGEST_AXIS) for size in sizes):
            raise ValueError(
                f"A sampled image must have fewer than 2**31 pixels, counting a border of one, and "
                f"{LONGEST_AXIS:,} at most along an axis. Got {', '.join(map(str, self.levels))}."
            )

    @abc.abstractmethod
    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        """Where the `point`-th sample of a flat output position falls. Lists run over the axes."""

    def on_level(self, point: Array, values: Sequence[Any]) -> Any:
        """Of one value for each level, that of the level which a point samples."""
        return values[0]

    @property
    def rank(self) -> int:
        return len(self.levels[0])

    @property
    def span(self) -> int:
        """The pixels that a sample reads along each axis."""
        return self.interpolation.span

    @property
    def fill(self) -> float:
        """What a corner outside the image reads."""
        return 0

    @property
    def folds(self) -> bool:
        """Whether such a corner reads a pixel inside instead, which `fold` names."""
        return False

    @property
    def reads_only_inside(self) -> bool:
        """Whether no sample that the op returns gives weight to a corner outside."""
        return self.folds

    def fold(self, index: Array, size: int) -> Array:
        return index

    def unfolded(self) -> "Sampler":
        """The same samples, on an image that has as much padding as any folded corner reaches."""
        return self

    @property
    def corners(self) -> list[Shape]:
        return _corners(self.span, self.rank)

    @property
    def pixels(self) -> int:
        return self._first_pixels[-1]

    @property
    def cells(self) -> int:
        """The gaps between pixels, and around them, in which a linear sample reads any."""
        return sum(math.prod(size + 1 for size in level) for level in self.levels)

    def reorder(self, values: Sequence[Any]) -> list[Any]:
        """From the order of an op's coordinates to that of the axes, or back."""
        return list(reversed(values) if self.x_first else values)

    def locate(self, query: Array, point: Array, coordinates: Sequence[Array]) -> Stencil:
        """`place`, with the border rule applied."""
        axes, live = self.place(query, point, self.reorder(coordinates)), True
        if self.border == "mmcv":
            live = every([(axis.low != -1) | (axis.fraction != 0) for axis in axes])
        elif self.border == "caffe":
            live = every([axis.low >= 0 for axis in axes])
            axes = [_hold_last_pixel(axis) for axis in axes]
        first, fold = (
            self.on_level(point, self._first_pixels[:-1]),
            self.fold if self.folds else None,
        )
        return Stencil(axes, self.interpolation, live, first, fold)

    @property
    def _first_pixels(self) -> list[int]:
        return starts([math.prod(level) for level in self.levels])


def _corners(span: int, rank: int) -> list[Shape]:
    return list(itertools.product(range(span), repeat=rank))


def _products(scale: Any, factors: Sequence[Sequence[Any]]) -> list[Array]:
    """For each corner, of its factor along each axis."""
    return [math.prod(corner, start=scale) for corner in itertools.product(*factors)]


def _share_inside(axis: Axis, weights: Sequence[Any], whole: int = 1) -> Array:
    """The sum of the weights whose pixels are inside: exactly `whole` if all are."""
    inside = [within(axis.low + i, axis.size) for i in range(len(weights))]
    share = total(jnp.where(i, weight, 0) for i, weight in zip(inside, weights, strict=True))
    return jnp.where(every(inside), whole, share).astype(axis.fraction.dtype)


def _hold_last_pixel(axis: Axis) -> Axis:
    slope = (axis.low != axis.size - 1).astype(axis.fraction.dtype)
    return axis._replace(fraction=axis.fraction * slope, slope=axis.slope * slope)
