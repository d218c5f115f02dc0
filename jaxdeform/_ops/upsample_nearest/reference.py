"""Nearest upsampling in `jax.numpy`."""

import jax.numpy as jnp
from jax import Array

from jaxdeform._runtime.op import widen
from jaxdeform._shapes.indexing import Shape, scale_index


def upsample_nearest(x: Array, size: Shape) -> Array:
    y = widen(x)
    for axis, (length, out) in enumerate(zip(x.shape[:-1], size, strict=True)):
        if out % length != 0:
            y = jnp.take(
                y, scale_index(jnp.arange(out, dtype=jnp.int32), length, out), axis, mode="clip"
            )
        else:
            y = jnp.repeat(y, out // length, axis)
    return y.astype(x.dtype)
