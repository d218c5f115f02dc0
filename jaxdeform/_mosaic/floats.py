"""The comparisons of floats that keep a NaN, for code that a kernel may run.

Mosaic makes `jnp.maximum` and `jnp.minimum` of floats into instructions that came with Ampere.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import target


def at_least(values: Array, low: Any) -> Array:
    """jnp.maximum(values, low), for a `low` that is not NaN."""
    if target.is_before_ampere():
        return jnp.where(values < low, low, values)
    return jnp.maximum(values, low)


def at_most(values: Array, high: Any) -> Array:
    """jnp.minimum(values, high), for a `high` that is not NaN."""
    if target.is_before_ampere():
        return jnp.where(values > high, high, values)
    return jnp.minimum(values, high)


def clip(values: Array, low: Any, high: Any) -> Array:
    """jnp.clip(values, low, high), for bounds that are not NaN."""
    if target.is_before_ampere():
        return at_most(at_least(values, low), high)
    return jnp.clip(values, low, high)
