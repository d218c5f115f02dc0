"""The coefficients of the spline that passes through an array's values.

Sampling a spline at whole pixels is a short convolution, and this is its inverse. That inverse is
usually run as a recursion along the axis. But it more than halves with each pixel, so here it is
cut off where it falls below the dtype's rounding, and every output is found by itself.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdeform._ops.ndimage.positions import Mode
from jaxdeform._sampling.interpolation import BSpline
from jaxdeform._shapes.indexing import total
from jaxdeform._shapes.window import repeat

# As `jnp.pad` names them. Every other mode takes "reflect", which is SciPy's "mirror".
_EXTENSIONS = dict.fromkeys(["reflect", "grid-mirror", "nearest"], "symmetric") | {
    "grid-wrap": "wrap"
}
_LONGEST = 64  # taps on each side. At order 5, the last would be 1e-23.


def prefilter(x: Array, axes: int, order: int, mode: Mode) -> Array:
    """Along the first `axes` of a float array."""
    if order < 2:
        return x
    centre, *sides = _taps(order, x.dtype)
    reach = len(sides)
    for axis in range(axes):
        # Without the barriers, XLA would work out each pass's input anew for every tap.
        padded = repeat(x, axis, (reach, reach), _EXTENSIONS.get(mode, "reflect"))
        padded = lax.optimization_barrier(padded)
        at = functools.partial(_shifted, padded, axis, reach)
        terms = [tap * (at(-step) + at(step)) for step, tap in enumerate(sides, 1)]
        x = lax.optimization_barrier(total([*reversed(terms), centre * at(0)]))  # smallest first
    return x


def _shifted(padded: Array, axis: int, reach: int, step: int) -> Array:
    return lax.slice_in_dim(padded, reach + step, padded.shape[axis] - reach + step, axis=axis)


def _taps(order: int, dtype: DTypeLike) -> list[float]:
    """From the centre outward."""
    whole_pixel: Any = 0.0 if order % 2 else 0.5
    forward = np.roll(np.pad(BSpline(order).weights(whole_pixel), (0, 2 * _LONGEST)), -(order // 2))
    inverse = np.fft.ifft(1 / np.fft.fft(forward)).real[:_LONGEST]
    least = max(float(jnp.finfo(dtype).eps) / 4, 1e-15)  # under which the transform is rounding
    return inverse[: np.argmax(abs(inverse) < least)].tolist()
