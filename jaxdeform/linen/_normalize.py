"""The normalisation layer."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array

from jaxdeform import _layers, normalize
from jaxdeform._op import Implementation


class Normalize(nn.Module):
    """`jaxdeform.normalize`, with a learned scale if asked, as in SSD and NormFace.

    Attributes:
      use_scale: whether to multiply the result by a parameter `scale`, of shape `(C,)`.
      channel_shared: makes that one number for all channels, of shape `(1,)`.
      scale_init: its initialiser. SSD starts at 20.
      dtype: of the result; by default that of `x`, promoted with the scale's.
      param_dtype: of the scale. The other fields are the function's options.

    Example:
      >>> layer = jd.linen.Normalize(use_scale=True, scale_init=jax.nn.initializers.constant(20))
      >>> layer.init_with_output(jax.random.key(0), jnp.ones((1, 4)))[0].tolist()
      [[10.0, 10.0, 10.0, 10.0]]
    """

    ord: int = 2
    axis: int | Sequence[int] = -1
    epsilon: float | None = None
    return_norm: bool = False
    fix_gradient: bool = False
    bp_norm: bool = True
    use_scale: bool = False
    channel_shared: bool = False
    scale_init: Initializer = nn.initializers.ones_init()
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: Array) -> Any:
        """Returns `y` like `x`, or `(y, norm)` with `return_norm`. The norm is not scaled."""
        scale = None
        if self.use_scale:
            shape = (1,) if self.channel_shared else x.shape[-1:]
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        x, scale = promote_dtype(x, scale, dtype=self.dtype)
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
            return _layers.rescale(result[0], scale), result[1]
        return _layers.rescale(result, scale)
