"""Along one axis, the weight of each pixel that a sample reads, and its derivative."""

from typing import Any, Literal

from jax import Array

Mode = Literal["nearest", "linear", "cubic"]

SPANS = {"nearest": 1, "linear": 2, "cubic": 4}  # the pixels that a sample reads
_A = -0.75  # of Keys' cubic, as in torch and OpenCV


def weights(mode: Mode, t: Array) -> list[Array]:
    """For a sample that is `t` of the way between two pixels. For the nearest, `t` is 0 or NaN."""
    u = 1 - t
    if mode == "cubic":
        near = [((_A + 2) * d - (_A + 3)) * d * d + 1 for d in (t, u)]
        return [_A * t * u * u, *near, _A * u * t * t]
    return [u, t][: SPANS[mode]]


def slopes(mode: Mode, t: Array, slope: Any) -> list[Any]:
    """The derivatives of `weights`, where that of `t` is `slope`."""
    if mode != "cubic":
        return [-slope, slope][: SPANS[mode]]
    u = 1 - t
    near = [(3 * (_A + 2) * d - 2 * (_A + 3)) * d for d in (t, u)]
    return [slope * s for s in (_A * u * (u - 2 * t), near[0], -near[1], _A * t * (2 * u - t))]
