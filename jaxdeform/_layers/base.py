"""How a layer describes its parameters, so that either framework can hold them.

A layer has two methods. `_parts` takes channel counts and lists its parameters and sublayers,
which linen makes in a call and NNX in the constructor. `_forward` takes an object that has them as
attributes, and then the call's arguments.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
from flax.typing import Initializer
from jax import Array

from jaxdeform._runtime.op import widen
from jaxdeform._shapes.indexing import Shape
from jaxdeform.points import SamplingPoints

zeros = jax.nn.initializers.zeros
lecun_normal = jax.nn.initializers.lecun_normal()
xavier_uniform = jax.nn.initializers.xavier_uniform()


@dataclasses.dataclass(frozen=True)
class Param:
    init: Initializer
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Sublayer:
    kind: Literal["dense", "conv", "depthwise", "norm"]
    inputs: int
    outputs: int
    options: dict[str, Any]  # which have the same names in linen and NNX

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of its parameters."""
        bias = {"bias": (self.outputs,)} if self.options.get("use_bias", True) else {}
        if self.kind == "norm":
            return {"scale": (self.outputs,), **bias}
        inputs = 1 if self.kind == "depthwise" else self.inputs
        return {"kernel": (*self.options.get("kernel_size", ()), inputs, self.outputs), **bias}


Parts = dict[str, Param | Sublayer | None]


class Layer:
    def _options(self, *names: str) -> dict[str, Any]:
        """Some fields, to be passed on under their own names."""
        return {name: getattr(self, name) for name in names}

    def _projection(self, inputs: int, outputs: int, **options: Any) -> Sublayer:
        fields = self._options("dtype", "param_dtype", "precision", "kernel_init", "bias_init")
        return Sublayer("dense", inputs, outputs, fields | options)

    def _predictor(self, inputs: int, outputs: int, bias_init: Initializer = zeros) -> Sublayer:
        return self._projection(inputs, outputs, kernel_init=zeros, bias_init=bias_init)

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
