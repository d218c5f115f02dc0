"""How far the cases' samples move."""

from typing import Any, Literal

import numpy as np

Spread = Literal["usual", "zero", "sigma 8", "uniform", "one pixel"]


def shifts(spread: Spread, start: np.ndarray, size: Any) -> np.ndarray:
    """Offsets in pixels, for samples that would be at `start` in an image of `size`."""
    random = np.random.default_rng(1)
    if spread == "uniform":
        return random.random(start.shape, np.float32) * size - start
    if spread == "one pixel":
        return np.floor_divide(size, 2) + 0.5 - start
    sigma = {"usual": 2, "zero": 0, "sigma 8": 8}[spread]
    return sigma * random.standard_normal(start.shape, np.float32)


def for_window(
    spread: Spread, x: tuple[int, ...], groups: int, size: int = 3, stride: int = 1
) -> np.ndarray:
    """`(N, *out, G * K * 2)`, for a square window that is padded by half its size."""
    out = [-(-length // stride) for length in x[1:3]]
    row, column, _, down, right = np.indices((*out, groups, size, size))
    start = np.stack([row * stride + down, column * stride + right], -1) - size // 2
    return shifts(spread, np.broadcast_to(start, (x[0], *start.shape)), x[1:3]).reshape(
        x[0], *out, -1
    )
