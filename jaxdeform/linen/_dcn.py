"""InternImage's deformable blocks."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform import _checks, _layers, deform_aggregate
from jaxdeform._op import Implementation
from jaxdeform._positions import WindowSampler
from jaxdeform._sampler import Border
from jaxdeform._window import Padding, Steps, Window, window_size
from jaxdeform.linen._depthwise_conv import DepthwiseConv


class _Block(nn.Module):
    features: int
    kernel_size: Sequence[int] = (3, 3)
    strides: Steps = 1
    padding: Padding = "SAME"
    kernel_dilation: Steps = 1
    group: int = 4
    offset_scale: float = 1.0
    dw_kernel_size: Sequence[int] | None = None
    center_feature_scale: bool = False
    remove_center: bool = False
    border: Border = "zeros"
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = nn.initializers.xavier_uniform()
    bias_init: Initializer = nn.initializers.zeros_init()
    implementation: Implementation = None
    reproducible: bool = True

    @nn.nowrap
    def _sampler(self, x: Array) -> WindowSampler:
        size = window_size("kernel_size", self.kernel_size)
        _checks.divides("group", self.group, self.features, "features")
        image = _checks.image(x, len(size))[1]
        window = Window.of(image, size, self.strides, self.padding, self.kernel_dilation)
        return WindowSampler.over(window, self.border, self.offset_scale, self.remove_center)

    @nn.nowrap
    def _dense(self, name: str, features: int, zero: bool = False, bias: bool = True) -> nn.Dense:
        return nn.Dense(
            features,
            bias,
            self.dtype,
            self.param_dtype,
            self.precision,
            nn.initializers.zeros_init() if zero else self.kernel_init,
            nn.initializers.zeros_init() if zero else self.bias_init,
            name=name,
        )

    @nn.nowrap
    def _depthwise(self, name: str, size: Sequence[int]) -> DepthwiseConv:
        if len(window_size("dw_kernel_size", size)) != len(self.kernel_size):
            raise ValueError(f"dw_kernel_size must be as long as kernel_size, but it is {size}.")
        return DepthwiseConv(
            size,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            implementation=self.implementation,
            name=name,
        )

    @nn.nowrap
    def _aggregate(self, value: Array, offset: Array, weights: Array) -> Array:
        return deform_aggregate(
            value,
            offset,
            weights,
            kernel_size=self.kernel_size,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            offset_scale=self.offset_scale,
            remove_center=self.remove_center,
            border=self.border,
            implementation=self.implementation,
            reproducible=self.reproducible,
        )

    @nn.nowrap
    def _keep_centres(self, window: Window, y: Array, value: Array, guide: Array) -> Array:
        if not self.center_feature_scale:
            return y
        logits = self._dense("center_feature_scale_proj", self.group, zero=True)(guide)
        return _layers.blend_groups(y, _layers.centres(window, value), logits)


class DCNv3(_Block):
    """InternImage's block, from `(..., *image, C)` to `(..., *out, features)`.

    It is `input_proj`, `deform_aggregate`, then `output_proj`. A side branch on the input
    (`dw_conv`, `dw_norm`, GELU) feeds the linears `offset` and `mask`, which start at zero; a
    softmax over the taps turns the latter into weights.

    Attributes:
      group: how many groups of channels move independently.
      dw_kernel_size: the side branch's window; by default `kernel_size`.
      center_feature_scale: blends each window's centre back in, by a learned share for each group.
      kernel_init: of the two projections. The other fields are `deform_aggregate`'s, or Flax's.

    Example:
      >>> layer = jd.linen.DCNv3(features=16, group=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 5, 5, 16)))
      >>> y.shape, sorted(variables["params"])
      ((1, 5, 5, 16), ['dw_conv', 'dw_norm', 'input_proj', 'mask', 'offset', 'output_proj'])
    """

    @nn.compact
    def __call__(self, x: Array) -> Array:
        sampler = self._sampler(x)
        window, samples = sampler.window, self.group * sampler.points
        value = self._dense("input_proj", self.features)(x)
        side = self._depthwise("dw_conv", self.dw_kernel_size or self.kernel_size)(x)
        side = nn.LayerNorm(1e-6, self.dtype, self.param_dtype, name="dw_norm")(
            _layers.centres(window, side)
        )
        side = jax.nn.gelu(side, approximate=False)
        offset = self._dense("offset", samples * window.rank, zero=True)(side)
        weights = _layers.softmax_groups(self._dense("mask", samples, zero=True)(side), self.group)
        y = self._keep_centres(window, self._aggregate(value, offset, weights), value, side)
        return self._dense("output_proj", self.features)(y)


class DCNv4(_Block):
    """FlashInternImage's block, from `(..., *image, C)` to `(..., *out, features)`.

    It is `value_proj`, `deform_aggregate`, then `output_proj`. One linear, `offset_mask`, predicts
    all offsets and then all weights, with no softmax. It starts at zero, and so does the output.

    Attributes:
      dw_kernel_size: if set, a depthwise convolution `offset_mask_dw` comes before `offset_mask`.
      output_bias: whether `output_proj` has a bias.
      without_pointwise: leaves out both projections. The other fields are those of `DCNv3`.

    Example:
      >>> layer = jd.linen.DCNv4(features=16, group=2, strides=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 6, 6, 16)))
      >>> y.shape, sorted(variables["params"])
      ((1, 3, 3, 16), ['offset_mask', 'output_proj', 'value_proj'])
    """

    output_bias: bool = True
    without_pointwise: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        sampler = self._sampler(x)
        window, samples = sampler.window, self.group * sampler.points
        if self.without_pointwise:
            value = _layers.unprojected("x", x, self.features, self.dtype)
        else:
            value = self._dense("value_proj", self.features)(x)
        if self.dw_kernel_size is not None:
            x = self._depthwise("offset_mask_dw", self.dw_kernel_size)(x)
        predict = self._dense("offset_mask", samples * (window.rank + 1), zero=True)
        predicted = predict(_layers.centres(window, x))
        y = self._aggregate(value, *jnp.split(predicted, [samples * window.rank], axis=-1))
        y = self._keep_centres(window, y, value, y)
        if self.without_pointwise:
            return y
        return self._dense("output_proj", self.features, bias=self.output_bias)(y)
