"""The depthwise convolution layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform import depthwise_conv
from jaxdeform._layers.base import Builder, Layer, lecun_normal, read, zeros
from jaxdeform._layers.fields import check_computation, check_window
from jaxdeform._ops.depthwise_conv.api import check_activation
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._runtime.op import Implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.window import Padding, Steps


@dataclasses.dataclass(eq=False, repr=False)
class DepthwiseConv(Layer):
    kernel_size: Sequence[int]
    strides: Steps = 1
    padding: Padding = "SAME"
    kernel_dilation: Steps = 1
    channel_multiplier: int = 1
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = lecun_normal
    bias_init: Initializer = zeros
    implementation: Implementation = None
    activation: Activation = None

    def _setup(self, add: Builder, channels: int) -> None:
        size = check_window(self)
        checks.positive("channel_multiplier", self.channel_multiplier)
        check_computation(self)
        check_activation(self.activation)
        features = channels * self.channel_multiplier

        add.param("kernel", self.kernel_init, (*size, 1, features))
        if self.use_bias:
            add.param("bias", self.bias_init, (features,))
        else:
            add.absent("bias")

    def _forward(self, parts: Any, x: Array, segment_ids: Array | None) -> Array:
        kernel, bias = read(parts.kernel), read(parts.bias)
        x, kernel, bias = promote_dtype(as_array(x), kernel, bias, dtype=self.dtype)
        return depthwise_conv(
            x,
            kernel,
            bias,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            implementation=self.implementation,
            activation=self.activation,
            segment_ids=segment_ids,
        )
