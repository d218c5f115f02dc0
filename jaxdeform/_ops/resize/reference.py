"""Scales some axes, one after another, as a linear primitive whose transpose is itself.

JAX would transpose the gathers into scatters, which a GPU adds up in any order. Here the transpose
has taps of its own, and gathers too, so the gradient is the same bits on every run.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxdeform._ops.resize.taps import Scaling, Taps
from jaxdeform._runtime.op import widen
from jaxdeform._shapes.indexing import Shape, total

_MOST_UNROLLED = 8  # taps. XLA fuses so many additions into one loop, and reduces over more.


def scale(x: Array, scalings: tuple[Scaling, ...]) -> Array:
    """Along the axes before the last."""
    return _scale_p.bind(x, scalings=scalings)


def in_order(scalings: Sequence[Scaling]) -> list[int]:
    """The axes that change. Those that shrink come first, and those that grow last."""

    def cost(axis: int) -> tuple[float, int]:
        """A later axis has shorter rows, so among equals it gets the smaller image."""
        growth = scalings[axis].outputs / scalings[axis].T.outputs
        return growth, -axis if growth > 1 else axis

    return sorted((i for i, each in enumerate(scalings) if each.source != each.target), key=cost)


def _scale(x: Array, *, scalings: tuple[Scaling, ...]) -> Array:
    y = widen(x)
    for axis in in_order(scalings):
        y = along(scalings[axis].taps(), y, x.ndim - 1 - len(scalings) + axis)
    return y.astype(x.dtype)


def along(taps: Taps, x: Array, axis: int) -> Array:
    def weighted(pixels: np.ndarray, weights: np.ndarray) -> Array:
        values = jnp.take(x, pixels, axis, mode="clip")
        if (weights == 1).all():
            return values
        shaped = weights.reshape((1,) * axis + weights.shape + (1,) * (x.ndim - axis - 1))
        # An infinity must not meet a weight of zero.
        values = values if weights.all() else jnp.where(shaped != 0, values, 0)
        return values * shaped.astype(x.dtype)

    if taps.pixels.shape[1] > _MOST_UNROLLED:
        return weighted(*taps).sum(axis + 1)
    return total(map(weighted, taps.pixels.T, taps.weights.T))


def _shape(x: Any, scalings: tuple[Scaling, ...]) -> Shape:
    return *x.shape[: -len(scalings) - 1], *(each.outputs for each in scalings), x.shape[-1]


def _transpose(dy: Array, _: Any, *, scalings: tuple[Scaling, ...]) -> list[Array]:
    return [scale(dy, tuple(each.T for each in scalings))]


def _vmap(arrays: Any, dims: Any, *, scalings: tuple[Scaling, ...]) -> tuple[Array, int]:
    return scale(jnp.moveaxis(arrays[0], dims[0], 0), scalings), 0


_scale_p = Primitive("jaxdeform_resize")
_scale_p.def_impl(functools.partial(xla.apply_primitive, _scale_p))
_scale_p.def_abstract_eval(lambda x, scalings: x.update(shape=_shape(x, scalings)))
mlir.register_lowering(_scale_p, mlir.lower_fun(_scale, multiple_results=False))
ad.deflinear2(_scale_p, _transpose)
batching.primitive_batchers[_scale_p] = _vmap
