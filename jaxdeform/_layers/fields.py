"""Which fields a layer has, and checks of those that several layers share."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxdeform._runtime.op import check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import padding_rule, per_axis, window_size


def own_fields(layer: type) -> dict[str, Any]:
    """The type of each of a layer's fields, without linen's two or those of a user's subclass."""
    ours: Any = next(cls for cls in layer.__mro__ if cls.__module__.startswith("jaxdeform."))
    return {f.name: f.type for f in dataclasses.fields(ours) if f.name not in ("parent", "name")}


def as_field(layer: type, name: str, value: Any) -> Any:
    """A field's value in a form that is hashable, as `jit` needs."""
    return checks.flag(name, value) if own_fields(layer)[name] is bool else plain(value)


def check_window(layer: Any, name: str = "kernel_size") -> Shape:
    """Checks a window's size, strides, padding and dilation, and returns its size."""
    size = window_size(name, getattr(layer, name))
    per_axis("strides", layer.strides, len(size))
    padding_rule(layer.padding, len(size))
    per_axis("kernel_dilation", layer.kernel_dilation, len(size))
    return size


def check_computation(layer: Any, precision: Any = None) -> None:
    """Checks `implementation` and `dtype`, and the precision of a layer that has products."""
    check_implementation(layer.implementation)
    if layer.dtype is not None:
        jnp.dtype(layer.dtype)
    checks.precision(precision)
