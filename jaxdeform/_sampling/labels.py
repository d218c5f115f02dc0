"""Nearest sampling of integers and booleans, as floats that each hold a byte exactly."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._runtime.sharding import replicated
from jaxdeform._shapes.indexing import total


def sample_labels(sample: Callable[[Array], Array], x: Array, fill: Array) -> Array:
    """`sample` reads zeros outside, and NaN at a NaN position. Both become `fill`, of x's dtype."""
    stored = jnp.dtype(jnp.uint8 if x.dtype == bool else x.dtype)

    def toggled(labels: Array) -> Array:
        return labels ^ lax.broadcast_to_rank(replicated(fill).astype(stored), labels.ndim)

    # By shifts, since a bit cast between widths takes no symbolic size.
    unsigned, shifts = jnp.dtype(f"u{stored.itemsize}"), range(0, 8 * stored.itemsize, 8)
    words = toggled(x.astype(stored)).astype(unsigned)
    bytes_ = jnp.concatenate([words >> shift & 255 for shift in shifts], -1)
    y = jnp.nan_to_num(sample(bytes_.astype(jnp.bfloat16))).astype(unsigned)
    words = total(map(jnp.left_shift, jnp.split(y, len(shifts), -1), shifts))
    return toggled(words.astype(stored)).astype(x.dtype)
