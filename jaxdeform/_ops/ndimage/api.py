"""`map_coordinates` and `spline_filter`: their documentation, and the checks of their arguments."""

from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdeform._ops.ndimage import spline
from jaxdeform._ops.ndimage.positions import Mode
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array, exceeds, holds, is_int, plain
from jaxdeform._shapes.window import MOST_TAPS


def map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike | Sequence[ArrayLike],
    *,
    order: int = 3,
    mode: Mode = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
    implementation: Implementation = None,
) -> Array:
    """Reads an array between its points, by spline interpolation, as SciPy's function does.

    The modes are SciPy's. What `jax.scipy.ndimage` calls "constant" is "grid-constant" here, and
    its "wrap" is "grid-wrap". For a batch, or for channels, use `jax.vmap`.

    Args:
      input: an array of any rank: real, complex, integer or boolean.
      coordinates: `(input.ndim, ...)`, or an array for each axis, which then broadcast. They are
        indices into `input`, in the order of its axes. Keep them in float32.
      order: of the spline, from 0 to 5. Order 0 is the nearest point, and 1 is linear.
      mode: what lies outside: "constant", "grid-constant", "nearest", "reflect", "grid-mirror",
        "mirror", "wrap" or "grid-wrap".
      cval: the value outside, for "constant" and "grid-constant". It may be traced.
      prefilter: whether to apply `spline_filter` first. Without it, orders above 1 blur.
      implementation: as in `deform_conv`. The kernels take 1-D and 2-D arrays at every order, and
        3-D arrays up to order 3.

    Returns:
      An array with the shape of one axis's coordinates, in the dtype of `input`.

    Example:
      >>> x = jnp.array([[0.0, 1.0], [2.0, 3.0]])
      >>> jd.ndimage.map_coordinates(x, [[0.5, 1.0], [0.5, 2.0]], order=1, cval=-1).tolist()
      [1.5, -1.0]
    """
    x, order = _array(input), _order(order)
    checks.one_of("mode", mode, get_args(Mode))
    check_implementation(implementation)
    if (corners := (order + 1) ** x.ndim) > MOST_TAPS:
        raise ValueError(
            f"A sample may read {MOST_TAPS:,} points, but at order {order} in {x.ndim} dimensions "
            f"it would read {corners:,}."
        )
    filtered = checks.flag("prefilter", prefilter) and order > 1
    axes, fill = _coordinates(coordinates, x), _cval(cval, x, mode)
    return spline.map_coordinates(order, mode, filtered, implementation, x, axes, fill)


def spline_filter(input: ArrayLike, order: int = 3, *, mode: Mode = "mirror") -> Array:
    """The coefficients of the spline that passes through an array's values, as in SciPy.

    To read one array many times, filter it once, and pass `prefilter=False` to `map_coordinates`.

    Args:
      input: an array of any rank.
      order: of the spline, from 0 to 5. At orders 0 and 1 the coefficients are the values.
      mode: as in `map_coordinates`.

    Returns:
      An array of the same shape, in float32 at least.

    Example:
      >>> jd.ndimage.spline_filter(jnp.array([0.0, 1.0, 0.0])).round(4).tolist()
      [-1.0, 2.0, -1.0]
    """
    checks.one_of("mode", mode, get_args(Mode))
    return spline.spline_filter(_order(order), mode, _array(input))


def _array(input: ArrayLike) -> Array:
    if input is None:
        raise TypeError("input must be an array, but it is None.")
    x = as_array(input)
    if not x.ndim or 0 in x.shape:
        raise ValueError(
            f"input must have an axis, and none that is empty. Its shape is {x.shape}."
        )
    return x


def _order(order: Any) -> int:
    if not is_int(given := plain(order)) or not 0 <= given <= 5:
        raise ValueError(f"order must be an int from 0 to 5, but it is {order!r}.")
    return int(given)


def _coordinates(coordinates: Any, x: Array) -> Array | list[Array]:
    """An array stays whole, since the kernels read it as it is."""
    given: Array | list[Array]
    if isinstance(coordinates, Sequence):
        given = axes = list(map(as_array, coordinates))
        got = f"{len(axes)} arrays"
    else:
        given = as_array(coordinates)
        axes, got = [given] * x.ndim * (given.shape[:1] == (x.ndim,)), f"shape {given.shape}"
        got += ". Move its last axis to the front" * (given.shape[-1:] == (x.ndim,))
    if len(axes) != x.ndim:
        raise ValueError(
            f"coordinates must have an entry for each axis of input {x.shape}, but it has {got}."
        )
    try:
        lax.broadcast_shapes(*(axis.shape for axis in axes))
    except ValueError:
        shapes = [axis.shape for axis in axes]
        raise ValueError(f"coordinates must broadcast, but their shapes are {shapes}.") from None
    for axis, size in zip(axes, x.shape, strict=True):
        if jnp.issubdtype(axis.dtype, jnp.floating):
            checks.fine_enough("coordinates", axis, [size])
        elif not jnp.issubdtype(axis.dtype, jnp.integer):
            raise TypeError(f"coordinates must be real numbers, but their dtype is {axis.dtype}.")
        elif exceeds(size, 2**24) and not jax.enable_x64.value:
            raise ValueError(
                f"Integer coordinates become float32, which cannot count to {size:,}. Index the "
                "array with them, or set jax_enable_x64."
            )
    return given


def _cval(cval: Any, x: Array, mode: Mode) -> Array | None:
    """None where it changes nothing."""
    given = plain(cval)
    if not isinstance(given, Tracer | int | float | complex) or jnp.shape(given):
        raise TypeError(f"cval must be one number, but it is {cval!r}.")
    if jnp.iscomplexobj(given) and not jnp.iscomplexobj(x):
        raise TypeError(f"cval is complex, but input is {x.dtype}.")
    if isinstance(given, Tracer):
        return given if "constant" in mode else None
    if given == 0 or "constant" not in mode:
        return None
    is_label = jnp.issubdtype(x.dtype, jnp.integer) and holds(x.dtype, given)
    return jax.device_put(x.dtype.type(given) if is_label else given * 1.0)
