"""InternImage's deformable blocks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform import deform_aggregate
from jaxdeform._layers.base import (
    Builder,
    Layer,
    check_unprojected,
    softmax_groups,
    xavier_uniform,
    zeros,
)
from jaxdeform._layers.fields import check_computation, check_window
from jaxdeform._runtime.op import Implementation, widen
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import REPEATING, Padding, Steps, Window, padding_rule, window_size
from jaxdeform.points._locate import in_windows


@dataclasses.dataclass(eq=False, repr=False)
class _Block(Layer):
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
    kernel_init: Initializer = xavier_uniform
    bias_init: Initializer = zeros
    implementation: Implementation = None

    def _check(self) -> None:
        size = check_window(self)
        one_window = Window.of(size, size, 1, "VALID", 1)
        WindowSampler.over(one_window, self.border, self.offset_scale, self.remove_center)
        check_computation(self, self.precision)

    def _samples(self, features: int) -> tuple[int, int]:
        """How many samples make an output, and how many coordinates each has."""
        size = window_size("kernel_size", self.kernel_size)
        checks.divides("group", self.group, features, "features")
        return self.group * (math.prod(size) - bool(self.remove_center)), len(size)

    def _dw_size(self, size: Sequence[int]) -> Shape:
        if len(window_size("dw_kernel_size", size)) != len(self.kernel_size):
            raise ValueError(f"dw_kernel_size must be as long as kernel_size, but it is {size}.")
        return tuple(size)

    def _dw_padding(self) -> str:
        """The side branch keeps the image's size, and continues the image as the window does."""
        rule = padding_rule(self.padding, len(self.kernel_size))
        return str(rule) if rule in REPEATING else "SAME"

    def _window(self, x: Array) -> Window:
        size = window_size("kernel_size", self.kernel_size)
        image = checks.image(x, len(size))[1]
        return Window.of(image, size, self.strides, self.padding, self.kernel_dilation)

    def _aggregate(self, window: Window, value: Array, offset: Array, weights: Array) -> Array:
        sampler = WindowSampler.over(window, self.border, self.offset_scale, self.remove_center)
        self._sow_points(lambda: in_windows(sampler, offset, weights))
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
        )


@dataclasses.dataclass(eq=False, repr=False)
class DCNv3(_Block):
    def _setup(self, add: Builder, channels: int, features: int) -> None:
        self._check()
        samples, rank = self._samples(features)
        dw_size = self._dw_size(self.dw_kernel_size or self.kernel_size)
        inits = {"kernel_init": self.kernel_init, "bias_init": self.bias_init}

        add.dense("input_proj", channels, features, **inits)
        add.depthwise_conv("dw_conv", channels, dw_size, self._dw_padding())
        add.layer_norm("dw_norm", channels, epsilon=1e-6)
        add.dense("offset", channels, samples * rank, kernel_init=zeros)
        add.dense("mask", channels, samples, kernel_init=zeros)
        if self.center_feature_scale:
            add.dense("center_feature_scale_proj", channels, self.group, kernel_init=zeros)
        else:
            add.absent("center_feature_scale_proj")
        add.dense("output_proj", features, features, **inits)

    def _forward(self, parts: Any, x: Array) -> Array:
        x = as_array(x)
        window, value = self._window(x), parts.input_proj(x)
        side = jax.nn.gelu(parts.dw_norm(_centres(window, parts.dw_conv(x))), approximate=False)
        weights = softmax_groups(parts.mask(side), self.group)
        y = self._aggregate(window, value, parts.offset(side), weights)
        if self.center_feature_scale:
            y = _blend(y, _centres(window, value), parts.center_feature_scale_proj(side))
        return parts.output_proj(y)


@dataclasses.dataclass(eq=False, repr=False)
class DCNv4(_Block):
    output_bias: bool = True
    without_pointwise: bool = False

    def _setup(self, add: Builder, channels: int, features: int) -> None:
        self._check()
        samples, rank = self._samples(features)
        inits = {"kernel_init": self.kernel_init, "bias_init": self.bias_init}

        add.dense("offset_mask", channels, samples * (rank + 1), kernel_init=zeros)
        if self.center_feature_scale:
            add.dense("center_feature_scale_proj", features, self.group, kernel_init=zeros)
        else:
            add.absent("center_feature_scale_proj")
        if self.dw_kernel_size is not None:
            add.depthwise_conv(
                "offset_mask_dw", channels, self._dw_size(self.dw_kernel_size), self._dw_padding()
            )
        if self.without_pointwise:
            check_unprojected("x", channels, features)
        else:
            add.dense("value_proj", channels, features, **inits)
            add.dense("output_proj", features, features, use_bias=self.output_bias, **inits)

    def _forward(self, parts: Any, x: Array) -> Array:
        x = as_array(x)
        window = self._window(x)
        value = x.astype(self.dtype or x.dtype) if self.without_pointwise else parts.value_proj(x)
        if self.dw_kernel_size is not None:
            x = parts.offset_mask_dw(x)
        predicted = parts.offset_mask(_centres(window, x))
        samples, rank = self._samples(value.shape[-1])
        y = self._aggregate(window, value, *jnp.split(predicted, [samples * rank], axis=-1))
        if self.center_feature_scale:
            y = _blend(y, _centres(window, value), parts.center_feature_scale_proj(y))
        return y if self.without_pointwise else parts.output_proj(y)


def _centres(window: Window, x: Array) -> Array:
    """The pixel at the centre of each window, or zero where that is in the padding."""
    for axis, (size, out) in enumerate(zip(window.image, window.output, strict=True)):
        first = window.position(axis, 0, 0) + window.centre[axis]
        if (first, window.strides[axis], out) != (0, 1, size):
            # Not a pad and a strided slice: XLA aborts when it fuses those into a GPU product.
            pixels = first + jnp.arange(out) * window.strides[axis]
            pixels = jnp.where(pixels < 0, size, pixels)
            x = jnp.take(x, pixels, axis - window.rank - 1, mode="fill", fill_value=0)
    return x


def _blend(a: Array, b: Array, logits: Array) -> Array:
    """Moves each group of channels from `a` towards `b`, by the sigmoid of its logit."""
    share = jnp.repeat(jax.nn.sigmoid(widen(logits)), a.shape[-1] // logits.shape[-1], axis=-1)
    return (a * (1 - share) + b * share).astype(a.dtype)
