"""Argument checks that several ops share. An error names the argument, and what would fit."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxdeform._shapes.forms import as_array, exceeds, is_int, is_size, plain
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import Window

# XLA aborts the process where an array's bytes do not fit an int64. No machine holds this many.
_MOST_ELEMENTS = 2**56
# Coordinates are too coarse if neighbouring values of their dtype are further apart, in pixels.
_COARSEST_STEP = 0.25


def one_of(name: str, value: Any, options: Sequence[Any]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def flag(name: str, value: Any) -> bool:
    """Python would take any string, "False" too, for true."""
    if (given := plain(value)) is not None and not (np.isscalar(given) and given in (0, 1)):
        raise TypeError(f"{name} must be True or False, known while tracing, not {value!r}.")
    return bool(given)


def positive(name: str, value: Any) -> None:
    if not is_int(value) or value < 1:
        raise ValueError(f"{name} must be a positive int, but it is {value!r}.")


def axes(axis: int | Sequence[int], x: Array) -> tuple[int, ...]:
    """Distinct axes of `x`, counted from the front and in order."""
    given = plain(axis)
    given = given if isinstance(given, Sequence) else [given]
    found = {int(a) % x.ndim for a in given if is_int(a) and -x.ndim <= a < x.ndim}
    if not found or len(found) != len(given):
        raise ValueError(f"axis must name distinct axes of x {x.shape}, but it is {axis!r}.")
    return tuple(sorted(found))


def divides(name: str, count: int, whole: int, what: str) -> None:
    positive(name, count)
    positive(what, whole)
    if whole % count:
        raise ValueError(f"{name} must divide {what} ({whole}), but it is {count}.")


def number(name: str, value: Any, infinite: bool = False) -> float:
    value = plain(value)
    is_scalar = jnp.isscalar(value) and not isinstance(value, Tracer | str)
    if not is_scalar or np.iscomplexobj(value):
        raise TypeError(f"{name} must be a number, real and known while tracing, not {value!r}.")
    if math.isnan(value) or (math.isinf(value) and not infinite):
        raise ValueError(
            f"{name} must be {'a number' if infinite else 'finite'}, but it is {value}."
        )
    return float(value)


def above_zero(name: str, value: Any) -> None:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be above zero, but it is {value}.")


def precision(value: Any) -> Any:
    """A pair of `lax.Precision`s, or an algorithm: what a product would have if traced now.

    The kernels are traced late, when a `default_matmul_precision` block may have ended.
    """
    value = jax.default_matmul_precision.value if value is None else value
    return _canonical_precision(tuple(value) if isinstance(value, list) else value)


@functools.lru_cache(typed=True)
def _canonical_precision(value: Any) -> Any:
    """Only a product knows all the forms that JAX takes."""
    matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    dot = functools.partial(lax.dot, precision=lax.Precision.DEFAULT if value is None else value)
    return jax.make_jaxpr(dot)(matrix, matrix).eqns[-1].params["precision"]


def floating(name: str, array: ArrayLike) -> Array:
    if array is None:
        raise TypeError(f"{name} must be a floating-point array, but it is None.")
    array = as_array(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating-point array, but its dtype is {array.dtype}.")
    return array


def real(name: str, array: ArrayLike) -> Array:
    """Floats or integers, as float64 if they have 64 bits, and otherwise as float32."""
    if array is None:
        raise TypeError(f"{name} must be an array of real numbers, but it is None.")
    array = as_array(array)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be an array of real numbers, but its dtype is {array.dtype}.")
    return array.astype(jnp.float64 if array.dtype.itemsize == 8 else jnp.float32)


def empty_as(array: ArrayLike, dtype: Any) -> Array:
    """An array as it is, but an empty one as `dtype`, since NumPy makes `[]` floats."""
    array = as_array(array)
    return array if array.size else array.astype(dtype)


def image(x: Array, rank: int) -> tuple[Shape, Shape, int]:
    """The batch axes, the spatial axes and the channel count of `x`."""
    if x.ndim <= rank or 0 in x.shape[-rank - 1 :]:
        raise ValueError(
            f"x must end in {rank} spatial axes and a channel axis, none of them empty, "
            f"but its shape is {x.shape}."
        )
    return x.shape[: -rank - 1], x.shape[-rank - 1 : -1], x.shape[-1]


def kernel(array: ArrayLike) -> Array:
    array = floating("kernel", array)
    if not 3 <= array.ndim <= 5 or array.size == 0:
        raise ValueError(
            "kernel must be (*window, input channels, features) with 1, 2 or 3 window axes, "
            f"none of them empty, but its shape is {array.shape}."
        )
    return array


def torch_kernel(x: Array, kernel: Array) -> str:
    """A hint for an error, if the kernel's shape would fit `x` in torch's order."""
    (features, inputs), channels = kernel.shape[:2], x.shape[-1]
    if channels % inputs or features % (channels // inputs):
        return ""
    axes = (*range(2, kernel.ndim), 1, 0)
    return f" Is the kernel in torch's order, (F, C, *window)? Pass kernel.transpose{axes}."


def addressable(name: str, shape: Shape) -> None:
    if exceeds(math.prod(shape), _MOST_ELEMENTS):
        raise ValueError(f"{name} would have shape {shape}, which is more than 2**56 elements.")


def fine_enough(name: str, array: Array, pixels: Sequence[Any]) -> None:
    """Warns of 16-bit coordinates that are too coarse to span any of these numbers of pixels."""
    spacing = float(jnp.finfo(array.dtype).eps) / 2  # just below 1
    steps = [spacing * count for count in pixels if not is_symbolic_dim(count)]
    if array.dtype.itemsize < 4 and max(steps, default=0) > _COARSEST_STEP:
        warnings.warn(
            f"{name} is {array.dtype}, which on this image moves in steps of up to "
            f"{max(steps):.2g} pixels. Compute it in float32.",
            stacklevel=3,
        )


def bias(array: ArrayLike | None, features: int) -> Array | None:
    if array is None:
        return None
    array = floating("bias", array)
    if array.shape != (features,):
        raise ValueError(f"bias must have shape ({features},), but its shape is {array.shape}.")
    return array


def offset_groups(window: Window, x: Array, offset: Array, taps: int) -> int:
    """Checks `offset` against the window's output, and returns its number of groups."""
    rank, got = window.rank, f"Got x {x.shape}, offset {offset.shape}."
    places = x.shape[: -rank - 1] + window.output
    if offset.ndim == x.ndim and offset.shape[-rank - 1] % (taps * rank) == 0:
        got += channels_first(offset.shape[-rank:] in (x.shape[-rank:], window.output))
    if offset.shape[:-1] != places or offset.ndim == 0:
        raise ValueError(
            f"offset must have shape {places} and then channels: x's batch axes, and the output's "
            f"size under these strides and padding. {got}"
        )
    groups, rest = divmod(offset.shape[-1], taps * rank)
    if rest or not groups:
        kernel = "x".join(map(str, window.size)) + " kernel"
        kernel += "" if taps == window.taps else " without its centre"
        raise ValueError(
            f"offset has {offset.shape[-1]} channels, but a {kernel} needs a multiple of "
            f"{taps * rank} ({rank} per tap). {got}"
        )
    if x.shape[-1] % groups:
        raise ValueError(
            f"offset holds {groups} groups, which do not divide x's {x.shape[-1]} channels. {got}"
        )
    return groups


def tap_weights(name: str, array: ArrayLike, offset: Array, rank: int) -> Array:
    """Checks an array with a number for each of `offset`'s taps."""
    array = floating(name, array)
    shape = (*offset.shape[:-1], offset.shape[-1] // rank)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, a number for each group and tap of offset "
            f"{offset.shape}, but its shape is {array.shape}."
        )
    return array


def level_shapes(shapes: Any) -> tuple[Shape, ...]:
    levels = plain(shapes)
    levels = levels if isinstance(levels, Sequence) else ()
    pairs = all(isinstance(level, Sequence) and len(level) == 2 for level in levels)
    if not (levels and pairs and all(is_size(n) for level in levels for n in level)):
        raise ValueError(
            "level_shapes must be (height, width) pairs of positive ints, known while tracing (a "
            f"static argument of jit), but it is {shapes!r}."
        )
    return tuple(map(tuple, levels))


def level_points(name: str, points: int | Sequence[int], levels: int) -> Shape:
    counts = plain(points)
    counts = counts if isinstance(counts, Sequence) else [counts] * levels
    if len(counts) != levels or not all(is_int(count) and count > 0 for count in counts):
        raise ValueError(
            f"{name} must be a positive int for each of {levels} levels, but it is {points!r}."
        )
    return tuple(map(int, counts))


def channels_first(likely: bool) -> str:
    return " Is it channels-first? jaxdeform takes channels last." if likely else ""
