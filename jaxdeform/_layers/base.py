"""What every layer is made of.

A layer is its fields and two methods. `_setup` checks the fields, and declares parameters and
sublayers to a `Builder`: linen runs it in each call, and NNX once, in the constructor. `_forward`
is the call, and finds what was declared as attributes of its first argument.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
from flax.typing import Initializer
from jax import Array

from jaxdeform._runtime.op import widen
from jaxdeform._shapes.indexing import Shape
from jaxdeform.points import SamplingPoints

zeros = jax.nn.initializers.zeros
lecun_normal = jax.nn.initializers.lecun_normal()
xavier_uniform = jax.nn.initializers.xavier_uniform()


class Builder(Protocol):
    """Adds parts to a layer, each with the layer's `dtype`, `param_dtype` and `precision`.

    Options have Flax's names and defaults, and a linear's may override those three. NNX draws a key
    for each parameter as it is added, so the order of the calls decides what a seed gives.
    """

    def param(self, name: str, init: Initializer, shape: Shape) -> None: ...

    def dense(self, name: str, inputs: int, outputs: int, **options: Any) -> None: ...

    def conv(self, name: str, inputs: int, outputs: int, size: Shape, **options: Any) -> None: ...

    def depthwise_conv(self, name: str, channels: int, size: Shape, padding: str) -> None: ...

    def layer_norm(self, name: str, channels: int, epsilon: float) -> None: ...

    def predictor(self, name: str, widths: Shape, **inits: Initializer) -> None: ...

    def absent(self, name: str) -> None:
        """A part that the fields leave out, and that reads as None."""


class Layer:
    def _sow_points(self, locate: Callable[[], SamplingPoints]) -> None:
        """Sows `locate()`, if the caller collects intermediates."""
        raise NotImplementedError


def read(param: Any) -> Array | None:
    """The value of a parameter that may be absent."""
    return None if param is None else param[...]


def check_unprojected(name: str, channels: int, features: int) -> None:
    if channels != features:
        raise ValueError(
            f"Without a projection, {name} must have {features} channels, as the output does, but "
            f"it has {channels}."
        )


def softmax_groups(logits: Array, groups: int) -> Array:
    """A softmax over each of `groups` equal parts of the last axis, in float32 at least."""
    parts = widen(logits).reshape(*logits.shape[:-1], groups, logits.shape[-1] // groups)
    return jax.nn.softmax(parts).reshape(logits.shape)
