"""The deformable convolution layer."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform import _checks, _layers, deform_conv
from jaxdeform._op import Implementation
from jaxdeform._sampler import Border
from jaxdeform._window import Padding, Steps, Window, window_size


class DeformConv(nn.Module):
    """A deformable convolution, with the convolution that predicts its offsets and mask.

    The predictor, named `offset`, starts at zero, so a fresh layer equals `flax.linen.Conv` with
    the same `kernel` and `bias`. Fields that are not listed here mean what they do in `Conv`.

    Attributes:
      offset_groups: how many groups of input channels move independently.
      modulated: whether to predict a mask too (DCNv2), or offsets alone (DCNv1).
      mask_scale: the mask is `mask_scale * sigmoid(predicted)`.
      max_offset: if set, the offsets are `max_offset * tanh(predicted)`.
      border: it, `implementation` and `reproducible` are as in `jaxdeform.deform_conv`.

    Example:
      >>> layer = jd.linen.DeformConv(features=16, kernel_size=(3, 3), strides=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 8, 8, 4)))
      >>> y.shape, variables["params"]["offset"]["kernel"].shape
      ((2, 4, 4, 16), (3, 3, 4, 27))
    """

    features: int
    kernel_size: Sequence[int]
    strides: Steps = 1
    padding: Padding = "SAME"
    kernel_dilation: Steps = 1
    feature_group_count: int = 1
    offset_groups: int = 1
    modulated: bool = True
    mask_scale: float = 2.0
    max_offset: float | None = None
    border: Border = "zeros"
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = nn.linear.default_kernel_init
    bias_init: Initializer = nn.initializers.zeros_init()
    implementation: Implementation = None
    reproducible: bool = True

    @nn.compact
    def __call__(
        self, x: Array, guide: Array | None = None, base_offset: Array | None = None
    ) -> Array:
        """Applies the layer.

        Args:
          x: `(..., *image, C)`.
          guide: `(..., *image, any channels)`, to predict from in place of `x`.
          base_offset: added to the predicted offsets, to whose shape it broadcasts.

        Returns:
          `(..., *out, features)`.
        """
        size = window_size("kernel_size", self.kernel_size)
        _, image, channels = _checks.image(x, len(size))
        window = Window.of(image, size, self.strides, self.padding, self.kernel_dilation)
        _checks.divides("feature_group_count", self.feature_group_count, channels, "x's channels")
        _checks.divides("feature_group_count", self.feature_group_count, self.features, "features")
        _checks.divides("offset_groups", self.offset_groups, channels, "x's channels")
        if guide is not None and guide.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"guide may differ from x only in channels. Got x {x.shape}, guide {guide.shape}."
            )

        shape = (*size, channels // self.feature_group_count, self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)

        samples = self.offset_groups * window.taps
        predicted = nn.Conv(
            samples * (window.rank + self.modulated),
            size,
            window.strides,
            window.padding,
            kernel_dilation=window.dilation,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            kernel_init=nn.initializers.zeros_init(),
            name="offset",
        )(x if guide is None else guide)
        offset, mask = _layers.offset_and_mask(
            predicted, samples * window.rank, self.mask_scale, self.max_offset, base_offset
        )

        x, kernel, bias = promote_dtype(x, kernel, bias, dtype=self.dtype)
        return deform_conv(
            x,
            offset,
            kernel,
            bias,
            mask=mask,
            strides=window.strides,
            padding=window.padding,
            kernel_dilation=window.dilation,
            border=self.border,
            precision=self.precision,
            implementation=self.implementation,
            reproducible=self.reproducible,
        )
