"""What a kernel does to its float32 sums when there is an activation.

With `z` for a sum plus its bias, the forward pass gives `activation(z)`, and the backward pass
`dz = dy * activation'(z)`. The formulas are `jax.nn`'s, so an infinite or NaN `z` gives what it
does there.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import memory, registers
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.view import Accumulators, View


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Its arrays are refs inside a kernel."""

    activation: Activation = dataclasses.field(metadata={"static": True})
    bias: Any = None  # (features,), in float32
    dy: Any = None  # in the backward pass

    def __call__(
        self, sums: Accumulators, vector: Array, targets: Callable[[Ref], View]
    ) -> Accumulators:
        """`y` or `dz`, for a thread's `vector` of features. `targets` finds the sums' places."""
        width = next(iter(sums.values())).shape[1]
        bias = None if self.bias is None else memory.load(self.bias, vector, width)
        dy = None if self.dy is None else targets(self.dy)
        return {at: self.apply(z, bias, dy.read(at) if dy else None) for at, z in sums.items()}

    def apply(self, sums: Array, bias: Array | None, dy: Array | None) -> Array:
        """The same, for a thread that has loaded what it needs."""
        z = sums if bias is None else sums + bias
        function, gradient = _FORMULAS[self.activation]
        return function(z) if dy is None else gradient(z, registers.widen(dy))


def _sigmoid(z: Array) -> Array:
    """Exactly 0 or 1 far from zero, where the power is infinite or zero."""
    return registers.reciprocal(1 + registers.exp2(z * -math.log2(math.e)))


def _silu(z: Array) -> Array:
    return z * _sigmoid(z)


def _silu_gradient(z: Array, dy: Array) -> Array:
    sigmoid = _sigmoid(z)
    return dy * sigmoid * (1 + z * (1 - sigmoid))


def _relu(z: Array) -> Array:
    return jnp.where(z <= 0, 0, z)  # which keeps a NaN


def _relu_gradient(z: Array, dy: Array) -> Array:
    return jnp.where(z > 0, dy, 0)


_FORMULAS: dict[Activation, tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]] = {
    "silu": (_silu, _silu_gradient),
    "relu": (_relu, _relu_gradient),
}
