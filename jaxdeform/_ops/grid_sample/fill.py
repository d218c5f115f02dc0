"""`fill_value`: what a corner outside the image reads."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdeform._sampling.padding import PaddingMode
from jaxdeform._shapes.forms import holds, plain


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
            raise TypeError(
                f"A traced fill_value must be {x.dtype}, as x is, not {fill.dtype}. Convert it "
                "with astype, or make it a static argument of jit."
            )
        return fill
    if not all(holds(x.dtype, number) for number in fill.ravel().tolist()):
        raise ValueError(f"fill_value is {value!r}, which x's dtype {x.dtype} cannot hold.")
    if floats and not fill.ndim:
        return math.nan if math.isnan(fill) else float(fill)  # one NaN, for `jit`'s cache
    return jax.device_put(
        fill.astype(jnp.promote_types(x.dtype, jnp.float32) if floats else x.dtype)
    )
