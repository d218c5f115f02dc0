"""An attention's mask, from the forms in which users hold it."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdeform._shapes.forms import from_tensor

_CONVERT = "Pass `mask == 0` for an additive mask, or `mask != 0` if nonzero means kept."


def keep_mask(mask: Any) -> Array:
    """A mask as booleans. An additive one is zero where it keeps, and would come out inverted."""
    mask = from_tensor(mask)
    mask = mask if hasattr(mask, "dtype") else np.asarray(mask)
    if mask.dtype != bool:
        is_float = jnp.issubdtype(mask.dtype, jnp.floating)
        if _is_known(mask):
            _check_values(jax.device_get(mask), is_float)
        elif is_float:
            warnings.warn(
                f"mask is {mask.dtype}, and its values are not known while tracing. It is read as "
                f"true where it is not zero, which inverts an additive mask. {_CONVERT}",
                stacklevel=2,
            )
    return jnp.asarray(mask) != 0


def _is_known(array: Any) -> bool:
    if isinstance(array, Array):
        return not isinstance(array, Tracer) and array.is_fully_addressable
    return isinstance(array, np.ndarray)


def _check_values(mask: np.ndarray, is_float: bool) -> None:
    # Among integers, any positive one keeps: masks that were images hold 255.
    wrong = mask[(mask != 0) & (mask != 1) if is_float else mask < 0]
    if wrong.size:
        raise ValueError(
            f"mask must be true or 1 where a value is kept, and false or 0 elsewhere, but it holds "
            f"{wrong[0]}. {_CONVERT}"
        )
    if is_float and mask.size and not mask.any():
        warnings.warn(
            f"mask is {mask.dtype} and all zeros, which keeps nothing, though as an additive mask "
            f"it would keep everything. {_CONVERT}",
            stacklevel=3,
        )
