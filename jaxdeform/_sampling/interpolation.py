"""Along one axis, the weight of each pixel that a sample reads, and its derivative."""

import abc
import dataclasses
from typing import Any, ClassVar

from jax import Array


@dataclasses.dataclass(frozen=True)
class Interpolation(abc.ABC):
    """Its methods take a sample that is `t` of the way from one pixel to the next."""

    span: ClassVar[int]  # the pixels that a sample reads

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


class Cubic(Interpolation):
    """Keys' kernel, as in torch and OpenCV."""

    span = 4
    _A = -0.75

    def weights(self, t: Array) -> list[Array]:
        a, u = self._A, 1 - t
        near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, u)]
        return [a * t * u * u, *near, a * u * t * t]

    def slopes(self, t: Array, slope: Any) -> list[Any]:
        a, u = self._A, 1 - t
        near = [(3 * (a + 2) * d - 2 * (a + 3)) * d for d in (t, u)]
        return [slope * s for s in (a * u * (u - 2 * t), near[0], -near[1], a * t * (2 * u - t))]


NEAREST, LINEAR, CUBIC = Nearest(), Linear(), Cubic()
