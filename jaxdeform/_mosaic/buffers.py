"""Keeps a kernel's operands and results aligned."""

from typing import Any

import jax
from jax import lax

ALIGNMENT = 256  # bytes. XLA's own buffers have it, and Mosaic refuses one that does not.


def own_buffers(arrays: Any) -> Any:
    """Gives each array of a pytree a buffer of its own.

    XLA would pass a slice without copying it, or write a result straight into one, wherever that
    slice starts. Each array has a barrier to itself, since XLA logs a warning for one around
    several results.
    """
    return jax.tree.map(lax.optimization_barrier, arrays)
