"""Along one axis, the weight of each pixel that a sample reads, and its derivative."""

import abc
import dataclasses
import operator
from typing import Any

from jax import Array


@dataclasses.dataclass(frozen=True)
class Interpolation(abc.ABC):
    """Its methods take a sample that is `t` of the way from one pixel to the next."""

    @property
    @abc.abstractmethod
    def span(self) -> int:
        """The pixels that a sample reads."""

    @abc.abstractmethod
    def weights(self, t: Array) -> list[Array]: ...

    @abc.abstractmethod
    def slopes(self, t: Array, slope: Any) -> list[Any]:
        """The derivatives of `weights`, where that of `t` is `slope`."""


class Nearest(Interpolation):
    """Its sampler rounds the position, so `t` is 0 or NaN."""

    span = 1

    def weights(self, t: Array) -> list[Array]:
        return [1 - t]

    def slopes(self, t: Array, slope: Any) -> list[Any]:
        return [-slope]


class Linear(Interpolation):
    span = 2

    def weights(self, t: Array) -> list[Array]:
        return [1 - t, t]

    def slopes(self, t: Array, slope: Any) -> list[Any]:
        return [-slope, slope]


@dataclasses.dataclass(frozen=True)
class Cubic(Interpolation):
    """Keys' kernel, as in torch and OpenCV."""

    a: float = -0.75

    span = 4

    def weights(self, t: Array) -> list[Array]:
        a, u = self.a, 1 - t
        near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, u)]
        return [a * t * u * u, *near, a * u * t * t]

    def slopes(self, t: Array, slope: Any) -> list[Any]:
        a, u = self.a, 1 - t
        near = [(3 * (a + 2) * d - 2 * (a + 3)) * d for d in (t, u)]
        return [slope * s for s in (a * u * (u - 2 * t), near[0], -near[1], a * t * (2 * u - t))]


@dataclasses.dataclass(frozen=True)
class BSpline(Interpolation):
    """An even order is centred on the nearest pixel, so its `t` starts half a pixel before that."""

    order: int

    @property
    def span(self) -> int:
        return self.order + 1

    def weights(self, t: Array) -> list[Array]:
        """Each order is a blend of two neighbours of the order below: de Boor's recurrence."""
        weights = [1 - t, t]
        for n in range(2, self.order + 1):
            shares = [weight * (1 / n) for weight in weights]
            falling = [(k + 1 - t) * share for k, share in enumerate(shares)]
            rising = [(t + (n - 1 - k)) * share for k, share in enumerate(shares)]
            weights = [falling[0], *map(operator.add, rising, falling[1:]), rising[-1]]
        return weights

    def slopes(self, t: Array, slope: Any) -> list[Any]:
        below = BSpline(self.order - 1).weights(t)
        return [slope * s for s in (-below[0], *map(operator.sub, below, below[1:]), below[-1])]


NEAREST, LINEAR, CUBIC = Nearest(), Linear(), Cubic()
