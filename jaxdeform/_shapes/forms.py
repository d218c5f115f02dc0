"""Arrays and sizes, from the forms in which users hold them."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.export import is_symbolic_dim


def as_array(value: Any) -> Array:
    """From a JAX array, a NumPy array or a torch tensor."""
    value = from_tensor(value)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:  # as FITS and NIfTI files may be
        value = value.astype(value.dtype.newbyteorder())
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu" and value.size:
        _check_narrowing(value)
    return jnp.asarray(value)


def _check_narrowing(integers: np.ndarray | np.generic) -> None:
    """Unless `jax_enable_x64` is set, JAX keeps an integer's low 32 bits, without a word."""
    held = np.iinfo(jax.dtypes.canonicalize_dtype(integers.dtype))
    if held.dtype == integers.dtype:
        return
    for extreme in integers.min(), integers.max():
        if not held.min <= extreme <= held.max:
            raise ValueError(
                f"An array of {integers.dtype} holds {extreme}, which does not fit JAX's "
                f"{held.dtype}. Renumber its values, or set jax_enable_x64."
            )


def from_tensor(value: Any) -> Any:
    """A torch tensor as a NumPy array, and anything else as it is."""
    if not hasattr(type(value), "detach"):
        return value
    value = value.detach().cpu()
    if str(value.dtype) == "torch.bfloat16":  # which torch cannot hand to NumPy
        return value.float().numpy().astype(jnp.bfloat16)
    return value.numpy()


def plain(value: Any) -> Any:
    """Arrays, tensors and lists, however nested, as Python's numbers and tuples.

    Anything else, a tracer too, is left for the caller's check to judge.
    """
    if hasattr(type(value), "tolist") and not isinstance(value, Tracer):
        value = jax.device_get(value).tolist() if isinstance(value, Array) else value.tolist()
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):  # not a named tuple
        return tuple(map(plain, value))
    return value


def is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_size(value: Any) -> bool:
    """Whether it is a positive int, or a symbolic size as `jax.export` makes them."""
    return is_symbolic_dim(value) or (is_int(value) and value > 0)


def exceeds(size: Any, limit: int) -> bool:
    """A symbolic size is not known to."""
    return not is_symbolic_dim(size) and size > limit


def holds(dtype: np.dtype, number: Any) -> bool:
    """Whether a real number is in a dtype's range, and whole if that is of integers."""
    if jnp.issubdtype(dtype, jnp.floating):
        return not math.isfinite(number) or abs(number) <= float(jnp.finfo(dtype).max)
    low, high = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return low <= number <= high and number == int(number)
