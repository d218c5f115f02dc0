"""The depthwise convolution layer."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform import _checks, depthwise_conv
from jaxdeform._op import Implementation
from jaxdeform._window import Padding, Steps, window_size


class DepthwiseConv(nn.Module):
    """A convolution with `channel_multiplier` filters for each channel.

    Its parameters interchange with those of a `flax.linen.Conv` that has a group for each channel,
    and its other fields mean what they do there. Products are exact float32, which meets any
    `precision`.

    Example:
      >>> layer = jd.linen.DepthwiseConv(kernel_size=(7, 7), channel_multiplier=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 8, 8, 4)))
      >>> y.shape, variables["params"]["kernel"].shape
      ((2, 8, 8, 8), (7, 7, 1, 8))
    """

    kernel_size: Sequence[int]
    strides: Steps = 1
    padding: Padding = "SAME"
    kernel_dilation: Steps = 1
    channel_multiplier: int = 1
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = nn.linear.default_kernel_init
    bias_init: Initializer = nn.initializers.zeros_init()
    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps `(..., *image, C)` to `(..., *out, C * channel_multiplier)`."""
        size = window_size("kernel_size", self.kernel_size)
        _checks.positive("channel_multiplier", self.channel_multiplier)
        features = _checks.image(x, len(size))[2] * self.channel_multiplier
        kernel = self.param("kernel", self.kernel_init, (*size, 1, features), self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (features,), self.param_dtype)
        return depthwise_conv(
            *promote_dtype(x, kernel, bias, dtype=self.dtype),
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            implementation=self.implementation,
        )
