"""The deformable convolution layer."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array, lax

from jaxdeform import deform_conv
from jaxdeform._layers.base import Builder, Layer, lecun_normal, read, zeros
from jaxdeform._layers.fields import check_computation, check_window
from jaxdeform._mosaic.ptx import VECTOR_BYTES
from jaxdeform._runtime.op import Implementation, widen
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.window import Padding, Steps, Window, padding_rule, per_axis, window_size
from jaxdeform.points._locate import in_windows


@dataclasses.dataclass(eq=False, repr=False)
class DeformConv(Layer):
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
    kernel_init: Initializer = lecun_normal
    bias_init: Initializer = zeros
    implementation: Implementation = None

    def _setup(self, add: Builder, channels: int, features: int, guide_channels: int) -> None:
        size = check_window(self)
        rank, groups = len(size), self.feature_group_count
        checks.divides("feature_group_count", groups, channels, "x's channels")
        checks.divides("feature_group_count", groups, features, "features")
        checks.divides("offset_groups", self.offset_groups, channels, "x's channels")
        checks.above_zero("mask_scale", self.mask_scale)
        if self.max_offset is not None:
            checks.above_zero("max_offset", self.max_offset)
        checks.one_of("border", self.border, get_args(Border))
        check_computation(self, self.precision)

        add.param("kernel", self.kernel_init, (*size, channels // groups, features))
        if self.use_bias:
            add.param("bias", self.bias_init, (features,))
        else:
            add.absent("bias")
        add.conv(
            "offset",
            guide_channels,
            self.offset_groups * math.prod(size) * (rank + bool(self.modulated)),
            size,
            strides=per_axis("strides", self.strides, rank),
            padding=padding_rule(self.padding, rank),
            kernel_dilation=per_axis("kernel_dilation", self.kernel_dilation, rank),
            kernel_init=zeros,
            conv_general_dilated=_at_tensor_core_width,
        )

    def _forward(
        self, parts: Any, x: Array, guide: Array | None, base_offset: Array | None
    ) -> Array:
        x, guide = as_array(x), None if guide is None else as_array(guide)
        size = window_size("kernel_size", self.kernel_size)
        image = checks.image(x, len(size))[1]
        window = Window.of(image, size, self.strides, self.padding, self.kernel_dilation)
        if guide is not None and guide.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"guide may differ from x only in channels. Got x {x.shape}, guide {guide.shape}."
            )

        predicted = widen(parts.offset(x if guide is None else guide))
        offset, logits = jnp.split(predicted, [self.offset_groups * window.taps * window.rank], -1)
        if self.max_offset is not None:
            offset = self.max_offset * jnp.tanh(offset)
        if base_offset is not None:
            offset = _add_base(offset, as_array(base_offset))
        mask = self.mask_scale * jax.nn.sigmoid(logits) if self.modulated else None
        self._sow_points(lambda: in_windows(WindowSampler.over(window, self.border), offset, mask))

        x, kernel, bias = promote_dtype(x, read(parts.kernel), read(parts.bias), dtype=self.dtype)
        return deform_conv(
            x,
            offset,
            kernel,
            bias,
            mask=mask,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            border=self.border,
            precision=self.precision,
            implementation=self.implementation,
        )


def _at_tensor_core_width(x: Array, kernel: Array, *args: Any, **options: Any) -> Array:
    """A convolution whose features are padded to 16 bytes. A 3x3 window's predictor has 27.

    cuDNN would pad them too, but with kernels of its own, which XLA cannot fuse with ours.
    """
    spare = -kernel.shape[-1] % (VECTOR_BYTES // kernel.dtype.itemsize)
    padded = jnp.pad(kernel, [(0, 0)] * (kernel.ndim - 1) + [(0, spare)])
    return lax.conv_general_dilated(x, padded, *args, **options)[..., : kernel.shape[-1]]


def _add_base(offset: Array, base: Array) -> Array:
    sizes = zip(base.shape[::-1], offset.shape[::-1], strict=False)
    if base.ndim > offset.ndim or any(a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"base_offset must broadcast to the offsets' shape {offset.shape}, "
            f"but its shape is {base.shape}."
        )
    return offset + jnp.broadcast_to(base, offset.shape)
