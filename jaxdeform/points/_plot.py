"""Draws sampling points over a picture."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from jaxdeform.points._locate import SamplingPoints

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(
    points: SamplingPoints,
    picture: ArrayLike,
    at: Sequence[int | Sequence[int]] | None = None,
    *,
    example: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws where some outputs of a 2-D layer sample. It needs matplotlib, the `plot` extra.

    Each output has a colour. A line runs from each anchor to its point, whose area grows with the
    size of its weight. Each map that the layer reads is stretched over the whole picture.

    Args:
      points: one entry of `collect`.
      picture: `(H, W)`, or `(H, W, 1, 3 or 4)`, as `imshow` takes it.
      at: the outputs to show, as (row, column), or as the numbers of queries or boxes. By default,
        nine that are spread evenly.
      example: which example of the batch, with its axes flattened.
      ax: where to draw; by default matplotlib's current axes.

    Returns:
      The axes.

    Example:
      >>> layer, x = jd.nnx.DeformConv(3, 8, (3, 3), rngs=nnx.Rngs(0)), jnp.ones((1, 16, 16, 3))
      >>> (points,) = jd.points.collect(nnx.capture(layer, nnx.Intermediate)(x)[1]).values()
      >>> ax = jd.points.plot(points, x[0], at=[(4, 4), (8, 12)])
    """
    import matplotlib.pyplot as plt

    picture = np.asarray(picture)
    if not isinstance(points, SamplingPoints):
        raise TypeError(f"points must be one entry of collect's result, not a {type(points)}.")
    if points.positions.shape[-1] != 2:
        raise ValueError(f"Only 2-D layers can be drawn, but this one reads {points.sizes[0]}.")
    if picture.ndim < 2 or picture.shape[2:] not in [(), (1,), (3,), (4,)]:
        raise ValueError(
            f"picture must be one image, (H, W) or (H, W, 1, 3 or 4), not {picture.shape}."
        )
    stretch = np.divide(picture.shape[:2], points.sizes)
    rows = [_row(points, example, output) for output in (_spread(points) if at is None else at)]

    ax = ax or plt.gca()
    ax.imshow(picture, cmap="gray")
    for number, row in enumerate(rows):
        anchors, positions = (
            ((np.asarray(array[row]) + 0.5) * stretch - 0.5).reshape(-1, 2).T[::-1]
            for array in (points.anchors, points.positions)
        )
        weights = np.abs(points.weights[row]).ravel()
        areas = 6 + 30 * weights / (weights.max() or 1)
        (x, y), colour = positions, f"C{number}"
        ax.plot([anchors[0], x], [anchors[1], y], color=colour, linewidth=0.8)
        ax.scatter(x, y, s=areas, c=colour, edgecolors="white", linewidths=0.5, zorder=3)
    # A margin shows the points just outside. Far ones would shrink the picture to nothing.
    height, width = picture.shape[:2]
    ax.set(xlim=(-0.5 - width / 20, width * 1.05), ylim=(height * 1.05, -0.5 - height / 20))
    ax.set_axis_off()
    return ax


def _spread(points: SamplingPoints) -> list[tuple[int, ...]]:
    count = 9 if len(points.outputs) == 1 else 3
    axes = [{size * (2 * i + 1) // (2 * count) for i in range(count)} for size in points.outputs]
    return list(itertools.product(*map(sorted, axes)))


def _row(points: SamplingPoints, example: int, output: int | Sequence[int]) -> tuple[int, ...]:
    """The index of one output of one example."""
    batch = points.weights.shape[: -2 - len(points.outputs)]
    place = np.atleast_1d(output)
    if not 0 <= example < np.prod(batch):
        raise ValueError(f"example must index the flattened batch {batch}, but it is {example}.")
    if len(place) != len(points.outputs) or not all((place >= 0) & (place < points.outputs)):
        raise ValueError(f"at must list places in the output {points.outputs}, not {output}.")
    return *map(int, np.unravel_index(example, batch)), *place
