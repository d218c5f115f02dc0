"""The normalisation layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array, lax

from jaxdeform import normalize
from jaxdeform._layers.base import Builder, Layer, read
from jaxdeform._layers.fields import check_computation
from jaxdeform._runtime.op import Implementation, widen
from jaxdeform._runtime.sharding import replicated
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array, is_int


@dataclasses.dataclass(eq=False, repr=False)
class Normalize(Layer):
    ord: int = 2
    axis: int | Sequence[int] = -1
    epsilon: float | None = None
    return_norm: bool = False
    fix_gradient: bool = False
    bp_norm: bool = True
    use_scale: bool = False
    channel_shared: bool = False
    scale_init: Initializer = jax.nn.initializers.ones
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    implementation: Implementation = None

    def _setup(self, add: Builder, channels: int) -> None:
        checks.one_of("ord", self.ord, (1, 2))
        axes = self.axis if isinstance(self.axis, Sequence) else [self.axis]
        if not axes or not all(map(is_int, axes)) or len(set(axes)) < len(axes):
            raise ValueError(f"axis must name distinct axes of x, but it is {self.axis!r}.")
        if self.epsilon is not None and checks.number("epsilon", self.epsilon) < 0:
            raise ValueError(f"epsilon must not be negative, but it is {self.epsilon}.")
        check_computation(self)

        if self.use_scale:
            add.param("scale", self.scale_init, (1 if self.channel_shared else channels,))
        else:
            add.absent("scale")

    def _forward(self, parts: Any, x: Array) -> Any:
        x, scale = promote_dtype(as_array(x), read(parts.scale), dtype=self.dtype)
        result = normalize(
            x,
            ord=self.ord,
            axis=self.axis,
            epsilon=self.epsilon,
            return_norm=self.return_norm,
            fix_gradient=self.fix_gradient,
            bp_norm=self.bp_norm,
            implementation=self.implementation,
        )
        if self.return_norm:
            return _rescale(result[0], scale), result[1]
        return _rescale(result, scale)


def _rescale(y: Array, scale: Array | None) -> Array:
    if scale is None:
        return y
    return (widen(y) * lax.broadcast_to_rank(widen(replicated(scale)), y.ndim)).astype(y.dtype)
