"""Along one axis, the pixels that each output reads, and their weights.

They depend on the sizes alone. So NumPy finds them, in float64, and a long axis loses no bits.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxdeform._sampling.interpolation import Interpolation
from jaxdeform._shapes.indexing import cdiv


class Taps(NamedTuple):
    """Both are `(outputs, most taps)`. A row with fewer taps is filled up with weights of zero."""

    pixels: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The linear map from an axis of `source` pixels to one of `target`, or its transpose."""

    source: int
    target: int
    interpolation: Interpolation
    align_corners: bool
    antialias: bool
    transposed: bool = False

    @property
    def outputs(self) -> int:
        return self.source if self.transposed else self.target

    @property
    def T(self) -> "Scaling":
        return dataclasses.replace(self, transposed=not self.transposed)

    def taps(self) -> Taps:
        pixels, weights = self._stretched() if self.antialias else self._plain()
        outputs = np.broadcast_to(np.arange(self.target)[:, None], pixels.shape)
        rows, columns = (pixels, outputs) if self.transposed else (outputs, pixels)
        return _by_row(rows.ravel(), columns.ravel(), weights.ravel(), self.outputs)

    @property
    def _step(self) -> tuple[int, int]:
        """The pixels from one output to the next, as a numerator and a denominator."""
        if self.align_corners:
            return (self.source - 1, self.target - 1) if self.target > 1 else (0, 1)
        return self.source, self.target

    def _plain(self) -> Taps:
        """A tap that falls outside reads the outermost pixel."""
        outputs, span = np.arange(self.target), self.interpolation.span
        if span == 1:
            return Taps((outputs * self.source // self.target)[:, None], np.ones((self.target, 1)))
        # In integers, so that an output on a pixel's centre gives its neighbours no weight at all.
        if self.align_corners:
            above, below = outputs * (self.source - 1), max(self.target - 1, 1)
        else:
            above, below = (2 * outputs + 1) * self.source - self.target, 2 * self.target
        pixels = (above // below)[:, None] + np.arange(span) - (span - 1) // 2
        fractions: Any = above % below / below
        return Taps(
            pixels.clip(0, self.source - 1), np.stack(self.interpolation.weights(fractions), 1)
        )

    def _stretched(self) -> Taps:
        """The interpolation is as much wider as the axis shrinks, and taps outside are dropped."""
        # In integers, as above. A pixel is `2 * below` units long.
        (above, below), span = self._step, self.interpolation.span
        width = 2 * max(above, below)
        # torch has these centres even with `align_corners`.
        centres = above * (2 * np.arange(self.target)[:, None] + 1) - below
        first = (centres - span * width // 2) // (2 * below) + 1
        pixels = first + np.arange(cdiv(span * width, 2 * below))
        weights = _at_distance(self.interpolation, abs(2 * below * pixels - centres) / width)
        weights *= (pixels >= 0) & (pixels < self.source)
        return Taps(pixels.clip(0, self.source - 1), weights / weights.sum(1, keepdims=True))


def _at_distance(interpolation: Interpolation, distance: Any) -> np.ndarray:
    whole, fraction = np.divmod(distance, 1)
    behind: Any = interpolation.weights(fraction)[(interpolation.span - 1) // 2 :: -1]
    return np.select([whole == steps for steps in range(len(behind))], behind)


def _by_row(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, count: int) -> Taps:
    """From a sparse matrix's entries, of which some are zero, and some share a place."""
    width = columns.max() + 1
    places, place_of = np.unique(rows * width + columns, return_inverse=True)
    sums = np.bincount(place_of, weights)
    rows, columns = np.divmod(places[sums != 0], width)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    taps = Taps(*(np.zeros((count, slots.max() + 1), dtype) for dtype in (np.int32, float)))
    taps.pixels[rows, slots], taps.weights[rows, slots] = columns, sums[sums != 0]
    return taps
