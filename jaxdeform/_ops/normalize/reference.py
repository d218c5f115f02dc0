"""Normalisation in `jax.numpy`."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._runtime.op import widen


@dataclasses.dataclass(frozen=True)
class Norm:
    """The options of `normalize`."""

    ord: int
    epsilon: float
    return_norm: bool
    fix_gradient: bool
    bp_norm: bool

    def term(self, x: Array) -> Array:
        """What is summed. Not `abs`, whose slope at zero is one in JAX."""
        return x * (x if self.ord == 2 else jnp.sign(x))


def normalize(options: Norm, x: Array) -> list[Array]:
    """Over all the axes of `x`."""
    values = widen(x)
    size = options.term(values).sum(keepdims=True) + options.epsilon
    norm = jnp.sqrt(size) if options.ord == 2 else size
    y = values * (1 / norm)
    if options.fix_gradient:
        y = lax.stop_gradient(y) + lax.stop_gradient(norm) * (y - lax.stop_gradient(y))
    norm = norm if options.bp_norm else lax.stop_gradient(norm)
    return [y.astype(x.dtype), norm][: 1 + options.return_norm]
