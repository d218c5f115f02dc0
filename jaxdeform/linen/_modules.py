"""The layers as linen modules, which make their parts in a call."""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
from flax.typing import Initializer
from jax import Array

from jaxdeform._layers import (
    dcn,
    deform_attention,
    deform_conv,
    deform_roi_pool,
    depthwise_conv,
    normalize,
    predictor,
    rearrange,
)
from jaxdeform._layers.fields import as_field, own_fields
from jaxdeform._ops.roi_align.api import check_maps
from jaxdeform._shapes.indexing import Shape
from jaxdeform.points import SamplingPoints
from jaxdeform.points._collect import NAME


@dataclasses.dataclass(eq=False, repr=False)
class _Features:
    """As a last base class, this is a layer's first field."""

    features: int


class _Builder:
    """Makes a layer's parts inside its compact method. Sublayers take input sizes from a call."""

    def __init__(self, layer: Any) -> None:
        self.parts: dict[str, Any] = {}
        self._layer = layer
        self._dtypes = {"dtype": layer.dtype, "param_dtype": layer.param_dtype}

    def param(self, name: str, init: Initializer, shape: Shape) -> None:
        self.parts[name] = self._layer.param(name, init, shape, self._layer.param_dtype)

    def dense(self, name: str, inputs: int, outputs: int, **options: Any) -> None:
        options = self._dtypes | {"precision": self._layer.precision} | options
        self.parts[name] = nn.Dense(outputs, **options, name=name)

    def conv(self, name: str, inputs: int, outputs: int, size: Shape, **options: Any) -> None:
        options |= self._dtypes | {"precision": self._layer.precision}
        self.parts[name] = nn.Conv(outputs, size, **options, name=name)

    def depthwise_conv(self, name: str, channels: int, size: Shape, padding: str) -> None:
        options = self._dtypes | {"implementation": self._layer.implementation}
        self.parts[name] = DepthwiseConv(size, padding=padding, **options, name=name)

    def layer_norm(self, name: str, channels: int, epsilon: float) -> None:
        self.parts[name] = nn.LayerNorm(epsilon, use_fast_variance=False, **self._dtypes, name=name)

    def predictor(self, name: str, widths: Shape, **inits: Initializer) -> None:
        options: Any = self._dtypes | {"precision": self._layer.precision} | inits
        self.parts[name] = _Predictor(widths, **options, name=name)

    def absent(self, name: str) -> None:
        self.parts[name] = None


class _Module(nn.Module):
    def __post_init__(self) -> None:
        for name in own_fields(type(self)):
            object.__setattr__(self, name, as_field(type(self), name, getattr(self, name)))
        super().__post_init__()

    @nn.nowrap
    def _parts(self, *channels: int) -> Any:
        builder = _Builder(self)
        self._setup(builder, *channels)
        return types.SimpleNamespace(**builder.parts)

    @nn.nowrap
    def _sow_points(self, locate: Callable[[], SamplingPoints]) -> None:
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", NAME, locate())


class _Predictor(_Module, predictor.Predictor):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self._forward(self._parts(), x)


class DeformConv(_Module, deform_conv.DeformConv, _Features):
    """A deformable convolution, with the convolution that predicts its offsets and mask.

    The predictor, named `offset`, starts at zero, so a fresh layer equals `flax.linen.Conv` with
    the same `kernel` and `bias`. Fields that are not listed here mean what they do in `Conv`.

    Attributes:
      offset_groups: how many groups of input channels move independently.
      modulated: whether to predict a mask too (DCNv2), or offsets alone (DCNv1).
      mask_scale: the mask is `mask_scale * sigmoid(predicted)`.
      max_offset: if set, the offsets are `max_offset * tanh(predicted)`.
      border: it and `implementation` are as in `jaxdeform.deform_conv`.

    Example:
      >>> layer = jd.linen.DeformConv(features=16, kernel_size=(3, 3), strides=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 8, 8, 4)))
      >>> y.shape, variables["params"]["offset"]["kernel"].shape
      ((2, 4, 4, 16), (3, 3, 4, 27))
    """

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
        parts = self._parts(x.shape[-1], self.features, (x if guide is None else guide).shape[-1])
        return self._forward(parts, x, guide, base_offset)


class DCNv3(_Module, dcn.DCNv3, _Features):
    """InternImage's block, from `(..., *image, C)` to `(..., *out, features)`.

    It is `input_proj`, `deform_aggregate`, then `output_proj`. A side branch on the input
    (`dw_conv`, `dw_norm`, GELU) feeds the linears `offset` and `mask`, which start at zero; a
    softmax over the taps turns the latter into weights.

    Fields that are not listed here are `deform_aggregate`'s, or Flax's.

    Attributes:
      group: how many groups of channels move independently.
      dw_kernel_size: the side branch's window; by default `kernel_size`.
      center_feature_scale: blends each window's centre back in, by a learned share for each group.
      kernel_init: of the two projections.

    Example:
      >>> layer = jd.linen.DCNv3(features=16, group=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 5, 5, 16)))
      >>> y.shape, sorted(variables["params"])
      ((1, 5, 5, 16), ['dw_conv', 'dw_norm', 'input_proj', 'mask', 'offset', 'output_proj'])
    """

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self._forward(self._parts(x.shape[-1], self.features), x)


class DCNv4(_Module, dcn.DCNv4, _Features):
    """FlashInternImage's block, from `(..., *image, C)` to `(..., *out, features)`.

    It is `value_proj`, `deform_aggregate`, then `output_proj`. One linear, `offset_mask`, predicts
    all offsets and then all weights, with no softmax. It starts at zero, and so does the output.

    Fields that are not listed here are those of `DCNv3`.

    Attributes:
      dw_kernel_size: if set, a depthwise convolution `offset_mask_dw` comes before `offset_mask`.
      output_bias: whether `output_proj` has a bias.
      without_pointwise: leaves out both projections.

    Example:
      >>> layer = jd.linen.DCNv4(features=16, group=2, strides=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 6, 6, 16)))
      >>> y.shape, sorted(variables["params"])
      ((1, 3, 3, 16), ['offset_mask', 'output_proj', 'value_proj'])
    """

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self._forward(self._parts(x.shape[-1], self.features), x)


class DeformAttention(_Module, deform_attention.DeformAttention, _Features):
    """Multi-scale deformable attention, as in Deformable DETR, RT-DETR and D-FINE.

    The linears `sampling_offsets` and `attention_weights` read the query, and a softmax runs over
    all of a head's points. At the start each head looks in a direction of its own.

    Fields that are not listed here are `deform_attention`'s, or Flax's.

    Attributes:
      features: the width of the projected value, and of the output.
      num_heads: which must divide `features`.
      num_levels: the number of feature maps.
      num_points: for each head and level; an int, or one for each level.
      offset_scale: with box references, the share of a box's size that the offsets span.
      method: "bilinear", which transformers calls "default", or "discrete".
      use_value_proj: whether to apply `value_proj` first. D-FINE does not.
      use_output_proj: whether to apply `output_proj` last. D-FINE does not.
      kernel_init: of the two projections.

    Example:
      >>> layer = jd.linen.DeformAttention(features=16, num_heads=2, num_levels=2)
      >>> query, reference = jnp.ones((1, 5, 16)), jnp.full((1, 5, 1, 2), 0.5)
      >>> value, shapes = jnp.ones((1, 20, 16)), ((4, 4), (2, 2))
      >>> layer.init_with_output(jax.random.key(0), query, reference, value, shapes)[0].shape
      (1, 5, 16)
    """

    @nn.compact
    def __call__(
        self,
        query: Array,
        reference: Array,
        value: Array,
        level_shapes: Sequence[Sequence[int]],
        mask: Array | None = None,
    ) -> Array:
        """Applies the layer.

        Args:
          query: `(..., Q, any channels)`.
          reference: `(..., Q, num_levels or 1, 2 or 4)`, from 0 to 1: points as (x, y), or boxes
            as (centre x, centre y, width, height).
          value: `(..., sum of H * W, channels)`, the levels one after another.
          level_shapes: each level's (H, W), as static ints, or an array that is not traced.
          mask: `(..., sum of H * W)`, booleans or integers, true or positive where a value is kept.

        Returns:
          `(..., Q, features)`.
        """
        parts = self._parts(query.shape[-1], self.features, value.shape[-1])
        return self._forward(parts, query, reference, value, level_shapes, mask)


class DeformRoIPool(_Module, deform_roi_pool.DeformRoIPool):
    """Deformable RoI pooling: `roi_align`, with offsets for the bins that it predicts itself.

    It pools once without offsets. From that, `offset_fc` predicts a (dy, dx) for each bin, with
    three linears, and it pools again. The last linear starts at zero, so a fresh layer equals
    `roi_align`, or half of it if `modulated`.

    Fields that are not listed here are `roi_align`'s, or Flax's. `aligned` is always true.

    Attributes:
      hidden_features: the width between the linears.
      modulated: whether to multiply each bin by the sigmoid of `mask_fc`, which is two linears on
        the first pooling.
      dtype: of the maps, the hidden linears and the result; by default the result has that of `x`.
        Boxes, offsets and the mask stay in float32.
      kernel_init: of the hidden linears.

    Example:
      >>> layer = jd.linen.DeformRoIPool(7, spatial_scale=1 / 16, hidden_features=32)
      >>> x, boxes = jnp.ones((2, 8, 8, 4)), jnp.tile(jnp.array([8.0, 8, 64, 96]), (2, 5, 1))
      >>> y, variables = layer.init_with_output(jax.random.key(0), x, boxes)
      >>> y.shape, variables["params"]["offset_fc"]["fc3"]["kernel"].shape
      ((2, 5, 7, 7, 4), (32, 98))
    """

    @nn.compact
    def __call__(
        self, x: Array | Sequence[Array], boxes: Array, levels: Array | None = None
    ) -> Array:
        """Applies the layer.

        Args:
          x: a map `(..., H, W, C)`, or a sequence of them with a `spatial_scale` each. All share
            the layer's parameters.
          boxes: `(..., R, 4)`, as (x1, y1, x2, y2) in the input image's pixels.
          levels: ints `(..., R)`, the map that each box reads. By default its size decides.

        Returns:
          `(..., R, *output_size, C)`.
        """
        maps = check_maps(x)
        return self._forward(self._parts(maps[0].shape[-1]), maps, boxes, levels)


class DepthwiseConv(_Module, depthwise_conv.DepthwiseConv):
    """A convolution with `channel_multiplier` filters for each channel.

    Its parameters interchange with those of a `flax.linen.Conv` that has a group for each channel,
    and its other fields mean what they do there. Products are exact float32, which meets any
    `precision`. An `activation`, "silu" or "relu", follows the bias in the same kernel.

    Example:
      >>> layer = jd.linen.DepthwiseConv(kernel_size=(7, 7), channel_multiplier=2)
      >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 8, 8, 4)))
      >>> y.shape, variables["params"]["kernel"].shape
      ((2, 8, 8, 8), (7, 7, 1, 8))
    """

    @nn.compact
    def __call__(self, x: Array, segment_ids: Array | None = None) -> Array:
        """Maps `(..., *image, C)` to `(..., *out, C * channel_multiplier)`.

        `segment_ids` keeps packed sequences apart, as in `jaxdeform.depthwise_conv`.
        """
        return self._forward(self._parts(x.shape[-1]), x, segment_ids)


class Normalize(_Module, normalize.Normalize):
    """`jaxdeform.normalize`, with a learned scale if asked, as in SSD and NormFace.

    Fields that are not listed here are the function's options.

    Attributes:
      use_scale: whether to multiply the result by a parameter `scale`, of shape `(C,)`.
      channel_shared: makes that one number for all channels, of shape `(1,)`.
      scale_init: its initialiser. SSD starts at 20.
      dtype: of the result; by default that of `x`, promoted with the scale's.
      param_dtype: of the scale.

    Example:
      >>> layer = jd.linen.Normalize(use_scale=True, scale_init=jax.nn.initializers.constant(20))
      >>> layer.init_with_output(jax.random.key(0), jnp.ones((1, 4)))[0].tolist()
      [[10.0, 10.0, 10.0, 10.0]]
    """

    @nn.compact
    def __call__(self, x: Array) -> Any:
        """Returns `y` like `x`, or `(y, norm)` with `return_norm`. The norm is not scaled."""
        return self._forward(self._parts(x.shape[-1]), x)


class UpsampleNearest(_Module, rearrange.UpsampleNearest):
    """`jaxdeform.upsample_nearest`, from `(..., *image, C)` to `(..., *size, C)`.

    Example:
      >>> jd.linen.UpsampleNearest(2).apply({}, jnp.ones((1, 3, 4, 5))).shape
      (1, 6, 8, 5)
    """

    def __call__(self, x: Array) -> Array:
        return self._forward(x)


class BlockExpand(_Module, rearrange.BlockExpand):
    """`jaxdeform.block_expand`, from `(..., *image, C)` to `(..., *out, C * K)`.

    With `sequence`, it returns what `jaxdeform.block_sequence` does.

    Example:
      >>> jd.linen.BlockExpand((2, 2), strides=2).apply({}, jnp.ones((1, 4, 6, 3))).shape
      (1, 2, 3, 12)
    """

    def __call__(self, x: Array) -> Any:
        return self._forward(x)
