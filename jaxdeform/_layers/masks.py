"""An attention's mask, from the forms in which users hold it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdeform._shapes.forms import from_tensor

_CONVERT = "Pass `mask == 0` for an additive mask, or `mask != 0` if nonzero means kept."


def masked_values(value: Array, mask: Any) -> Array:
    """`value`, with zeros where `mask` is false or zero.

    An additive mask is zero where it keeps, and would come out inverted. So floats are refused, and
    so is a negative entry, which gives NaN if it is not known while tracing.
    """
    mask = from_tensor(mask)
    mask = mask if hasattr(mask, "dtype") else np.asarray(mask)
    if mask.shape != value.shape[:-1]:
        raise ValueError(f"mask must have shape {value.shape[:-1]}, but it has {mask.shape}.")
    if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.integer):
        raise TypeError(f"mask must hold booleans or integers, but it is {mask.dtype}. {_CONVERT}")
    if mask.dtype == bool:
        return jnp.where(mask[..., None], value, 0)
    if not _is_known(mask):
        value = jnp.where(mask[..., None] < 0, jnp.nan, value)
    elif (least := np.min(jax.device_get(mask), initial=0)) < 0:
        raise ValueError(
            f"mask must be positive where a value is kept, and 0 elsewhere, but it holds {least}. "
            f"{_CONVERT}"
        )
    return jnp.where(mask[..., None] != 0, value, 0)


def _is_known(array: Any) -> bool:
    if isinstance(array, Array):
        return not isinstance(array, Tracer) and array.is_fully_addressable
    return isinstance(array, np.ndarray)
