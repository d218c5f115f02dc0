"""Nearest sampling of integers and booleans, as floats that each hold a byte exactly."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def sample_labels(sample: Callable[[Array], Array], x: Array, fill_value: int) -> Array:
    """`sample` reads zeros outside, and NaN at a NaN position. Both become `fill_value`."""
    stored = jnp.uint8 if x.dtype == bool else x.dtype
    fill = np.array(fill_value, stored)
    bytes_ = lax.bitcast_convert_type(x.astype(stored) ^ fill, jnp.uint8)
    y = sample(bytes_.reshape(*x.shape[:-1], x.shape[-1] * fill.itemsize).astype(jnp.bfloat16))
    y = jnp.nan_to_num(y).astype(jnp.uint8).reshape(*y.shape[:-1], *bytes_.shape[x.ndim - 1 :])
    return (lax.bitcast_convert_type(y, stored) ^ fill).astype(x.dtype)
