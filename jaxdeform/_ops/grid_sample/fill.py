"""`fill_value`: what a corner outside the image reads."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxdeform._ops.grid_sample.positions import GridSampler, PaddingMode
from jaxdeform._runtime.op import widen
from jaxdeform._runtime.sharding import left_to_xla
from jaxdeform._sampling.reference import locate
from jaxdeform._shapes.forms import plain


def checked_fill(value: Any, x: Array, padding_mode: PaddingMode) -> Any:
    """A float, for one known number beside floats. Otherwise an array, of `()` or `(C,)`."""
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    fill: Any = jnp.asarray(value) if traced else np.asarray(plain(value))
    floats = jnp.issubdtype(x.dtype, jnp.floating)
    if not jnp.issubdtype(fill.dtype, jnp.floating) and fill.dtype.kind not in "biu":
        raise TypeError(f"fill_value must be a real number, or one a channel, not {value!r}.")
    if fill.shape not in ((), x.shape[-1:]):
        raise ValueError(
            f"fill_value must be a number, or one for each of x's {x.shape[-1]} channels, but its "
            f"shape is {fill.shape}."
        )
    if padding_mode != "zeros" and (traced or fill.any()):
        raise ValueError(f'fill_value needs padding_mode="zeros", but that is "{padding_mode}".')
    if traced:
        if not floats and fill.dtype != x.dtype:
            raise TypeError(f"A traced fill_value must be {x.dtype}, as x is, not {fill.dtype}.")
        return fill
    if not all(_holds(x.dtype, number) for number in fill.ravel().tolist()):
        raise ValueError(f"fill_value is {value!r}, which x's dtype {x.dtype} cannot hold.")
    if floats and not fill.ndim:
        return math.nan if math.isnan(fill) else float(fill)  # one NaN, for `jit`'s cache
    return jax.device_put(
        fill.astype(jnp.promote_types(x.dtype, jnp.float32) if floats else x.dtype)
    )


def add_fill(sampler: GridSampler, y: Array, grid: Array, fill: Array, batch_axes: int) -> Array:
    """Adds, to samples that read zeros outside, `fill` times the weight that they have there."""

    def filled(y: Array, grid: Array, fill: Array) -> list[Array]:
        dtype = jnp.result_type(widen(y), widen(grid))
        output = grid.shape[batch_axes:-1]
        query = lax.iota(jnp.int32, math.prod(output)).reshape(output)
        query = jnp.broadcast_to(query, grid.shape[:-1])
        outside = locate(sampler, query, query, grid.astype(dtype)).filling(1.0)[..., None]
        fill = lax.broadcast_to_rank(fill.astype(dtype), y.ndim)
        # As in the kernels, a fill that is not finite reaches no sample that has no weight outside.
        finite = jnp.isfinite(fill)
        share = outside * jnp.where(finite, fill, 0) + jnp.where(~finite & (outside != 0), fill, 0)
        return [(y.astype(dtype) + share).astype(y.dtype)]

    return left_to_xla(filled, [y, grid, fill], batch_axes)[0]


def _holds(dtype: np.dtype, number: Any) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        return not math.isfinite(number) or abs(number) <= float(jnp.finfo(dtype).max)
    low, high = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return low <= number <= high and number == int(number)
