"""Which fields a layer has, and checks of those that several layers share."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxdeform._runtime.op import check_implementation
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import padding_rule, per_axis, window_size


def own_fields(layer: type) -> list[str]:
    """The names of a layer's fields, without linen's two or those that a user's subclass adds."""
    ours: Any = next(cls for cls in layer.__mro__ if cls.__module__.startswith("jaxdeform."))
    return [f.name for f in dataclasses.fields(ours) if f.name not in ("parent", "name")]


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
    if precision is not None:  # only a product knows all the forms that JAX takes
        matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
        jax.eval_shape(functools.partial(jax.lax.dot, precision=precision), matrix, matrix)
