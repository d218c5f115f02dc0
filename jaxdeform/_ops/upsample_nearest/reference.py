"""Nearest upsampling in `jax.numpy`."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdeform._runtime.op import widen
from jaxdeform._shapes.indexing import Shape


def upsample_nearest(x: Array, size: Shape) -> Array:
    y = widen(x)
    for axis, (length, out) in enumerate(zip(x.shape[:-1], size, strict=True)):
        if out % length:
            y = jnp.take(y, np.arange(out) * length // out, axis, mode="clip")
        else:
            y = jnp.repeat(y, out // length, axis)
    return y.astype(x.dtype)
