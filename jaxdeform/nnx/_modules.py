"""The layers as NNX modules, which make their parts in the constructor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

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
from jaxdeform._shapes import checks
from jaxdeform._shapes.indexing import Shape
from jaxdeform.nnx._flax import nnx
from jaxdeform.nnx._initializer import HeldInitializer
from jaxdeform.points import SamplingPoints
from jaxdeform.points._collect import NAME


@dataclasses.dataclass(eq=False, repr=False)
class _In:
    """As a last base class, this gives a layer its first field, and `rngs`."""

    in_features: int
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs]


@dataclasses.dataclass(eq=False, repr=False)
class _InOut(_In):
    out_features: int


@dataclasses.dataclass(eq=False, repr=False)
class _OptionalIn:
    in_features: int | None = None
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None


class _Builder:
    """Makes a layer's parts, as its attributes."""

    def __init__(self, layer: Any, rngs: nnx.Rngs) -> None:
        self._layer, self._rngs = layer, rngs
        self._shared = {"dtype": layer.dtype, "param_dtype": layer.param_dtype, "rngs": rngs}

    def param(self, name: str, init: Initializer, shape: Shape) -> None:
        self._set(name, nnx.Param(init(self._rngs.params(), shape, self._layer.param_dtype)))

    def dense(self, name: str, inputs: int, outputs: int, **options: Any) -> None:
        options = self._shared | {"precision": self._layer.precision} | options
        self._set(name, nnx.Linear(inputs, outputs, **options))

    def conv(self, name: str, inputs: int, outputs: int, size: Shape, **options: Any) -> None:
        options |= self._shared | {"precision": self._layer.precision}
        self._set(name, nnx.Conv(inputs, outputs, size, **options))

    def depthwise_conv(self, name: str, channels: int, size: Shape, padding: str) -> None:
        options = self._shared | {"implementation": self._layer.implementation}
        self._set(name, DepthwiseConv(channels, size, padding=padding, **options))

    def layer_norm(self, name: str, channels: int, epsilon: float) -> None:
        self._set(
            name, nnx.LayerNorm(channels, epsilon=epsilon, use_fast_variance=False, **self._shared)
        )

    def predictor(self, name: str, widths: Shape, **inits: Initializer) -> None:
        options: Any = self._shared | {"precision": self._layer.precision} | inits
        self._set(name, _Predictor(widths, **options))

    def absent(self, name: str) -> None:
        self._set(name, None)

    def _set(self, name: str, part: Any) -> None:
        setattr(self._layer, name, nnx.data(part))


class _Module(nnx.Module):
    def __setattr__(self, name: str, value: Any) -> None:
        # Before NNX sees a field: it would take an array for data, and trace it.
        if name in own_fields(type(self)):
            is_initializer = name.endswith("_init") and callable(value)
            value = HeldInitializer(value) if is_initializer else as_field(type(self), name, value)
        super().__setattr__(name, value)

    def _sow_points(self, locate: Callable[[], SamplingPoints]) -> None:
        # `nnx.capture` sets this. Outside it, `sow` would grow the module on every call.
        if hasattr(self, "__captures__"):
            self.sow(nnx.Intermediate, NAME, locate())

    def _counts(self, *names: str) -> list[int]:
        """These fields, which are numbers of channels."""
        for name in names:
            checks.positive(name, getattr(self, name))
        return [getattr(self, name) for name in names]

    def _expect(self, name: str, array: Array, field: str = "in_features") -> None:
        channels = getattr(self, field)
        if array.shape[-1:] != (channels,):
            raise ValueError(
                f"{name} must have {channels} channels, as {field} says, but its shape is "
                f"{tuple(array.shape)}.{checks.channels_first(array.shape[1:2] == (channels,))}"
            )


@dataclasses.dataclass(eq=False, repr=False)
class _Predictor(_Module, predictor.Predictor):
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self._setup(_Builder(self, rngs))

    def __call__(self, x: Array) -> Array:
        return self._forward(self, x)


@dataclasses.dataclass(eq=False, repr=False)
class DeformConv(_Module, deform_conv.DeformConv, _InOut):
    """A deformable convolution, with the convolution that predicts its offsets and mask.

    Fields that are not listed here are those of `jaxdeform.linen.DeformConv`.

    Attributes:
      in_features: the channels of `x`.
      out_features: the channels of the output.
      guide_features: the channels of `guide`; by default `in_features`.

    Example:
      >>> layer = jd.nnx.DeformConv(4, 16, (3, 3), strides=2, rngs=nnx.Rngs(0))
      >>> layer(jnp.ones((2, 8, 8, 4))).shape, layer.offset.kernel.shape
      ((2, 4, 4, 16), (3, 3, 4, 27))
    """

    _: dataclasses.KW_ONLY
    guide_features: int | None = None

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        if self.guide_features is None:
            self.guide_features = self.in_features
        counts = self._counts("in_features", "out_features", "guide_features")
        self._setup(_Builder(self, rngs), *counts)

    def __call__(
        self, x: Array, guide: Array | None = None, base_offset: Array | None = None
    ) -> Array:
        """Maps `(..., *image, in_features)` to `(..., *out, out_features)`, as the linen layer."""
        self._expect("x", x)
        self._expect("guide", x if guide is None else guide, "guide_features")
        return self._forward(self, x, guide, base_offset)


class _Block(_Module):
    def __post_init__(self: Any, rngs: nnx.Rngs) -> None:
        self._setup(_Builder(self, rngs), *self._counts("in_features", "out_features"))

    def __call__(self: Any, x: Array) -> Array:
        self._expect("x", x)
        return self._forward(self, x)


@dataclasses.dataclass(eq=False, repr=False)
class DCNv3(_Block, dcn.DCNv3, _InOut):
    """InternImage's block, from `(..., *image, in_features)` to `(..., *out, out_features)`.

    The other fields are those of `jaxdeform.linen.DCNv3`.

    Example:
      >>> jd.nnx.DCNv3(16, 16, group=2, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 5, 16))).shape
      (1, 5, 5, 16)
    """


@dataclasses.dataclass(eq=False, repr=False)
class DCNv4(_Block, dcn.DCNv4, _InOut):
    """FlashInternImage's block, from `(..., *image, in_features)` to `(..., *out, out_features)`.

    The other fields are those of `jaxdeform.linen.DCNv4`.

    Example:
      >>> jd.nnx.DCNv4(16, 16, strides=2, rngs=nnx.Rngs(0))(jnp.ones((1, 6, 6, 16))).shape
      (1, 3, 3, 16)
    """


@dataclasses.dataclass(eq=False, repr=False)
class DeformAttention(_Module, deform_attention.DeformAttention, _InOut):
    """Multi-scale deformable attention, as in Deformable DETR, RT-DETR and D-FINE.

    Fields that are not listed here are those of `jaxdeform.linen.DeformAttention`.

    Attributes:
      in_features: the channels of `query`.
      out_features: the width of the projected value, and of the output.
      value_features: the channels of `value`; by default `in_features`.

    Example:
      >>> layer = jd.nnx.DeformAttention(16, 16, num_heads=2, num_levels=2, rngs=nnx.Rngs(0))
      >>> query, reference = jnp.ones((1, 5, 16)), jnp.full((1, 5, 1, 2), 0.5)
      >>> layer(query, reference, jnp.ones((1, 20, 16)), ((4, 4), (2, 2))).shape
      (1, 5, 16)
    """

    _: dataclasses.KW_ONLY
    value_features: int | None = None

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        if self.value_features is None:
            self.value_features = self.in_features
        counts = self._counts("in_features", "out_features", "value_features")
        self._setup(_Builder(self, rngs), *counts)

    def __call__(
        self,
        query: Array,
        reference: Array,
        value: Array,
        level_shapes: Sequence[Sequence[int]],
        mask: Array | None = None,
    ) -> Array:
        """Maps `(..., Q, in_features)` to `(..., Q, out_features)`, as the linen layer."""
        self._expect("query", query)
        self._expect("value", value, "value_features")
        return self._forward(self, query, reference, value, level_shapes, mask)


@dataclasses.dataclass(eq=False, repr=False)
class DeformRoIPool(_Module, deform_roi_pool.DeformRoIPool, _In):
    """Deformable RoI pooling: `roi_align`, with offsets for the bins that it predicts itself.

    Fields that are not listed here are those of `jaxdeform.linen.DeformRoIPool`.

    Attributes:
      in_features: the channels of each map, and of the output.

    Example:
      >>> layer = jd.nnx.DeformRoIPool(4, 7, 1 / 16, hidden_features=32, rngs=nnx.Rngs(0))
      >>> x, boxes = jnp.ones((2, 8, 8, 4)), jnp.tile(jnp.array([8.0, 8, 64, 96]), (2, 5, 1))
      >>> layer(x, boxes).shape, layer.offset_fc.fc3.kernel.shape
      ((2, 5, 7, 7, 4), (32, 98))
    """

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self._setup(_Builder(self, rngs), *self._counts("in_features"))

    def __call__(
        self, x: Array | Sequence[Array], boxes: Array, levels: Array | None = None
    ) -> Array:
        """Maps boxes `(..., R, 4)` to `(..., R, *output_size, C)`, as the linen layer."""
        maps = check_maps(x)
        self._expect("x", maps[0])
        return self._forward(self, maps, boxes, levels)


@dataclasses.dataclass(eq=False, repr=False)
class DepthwiseConv(_Module, depthwise_conv.DepthwiseConv, _In):
    """From `(..., *image, in_features)` to `(..., *out, in_features * channel_multiplier)`.

    The other fields are those of `jaxdeform.linen.DepthwiseConv`.

    Example:
      >>> layer = jd.nnx.DepthwiseConv(4, (7, 7), channel_multiplier=2, rngs=nnx.Rngs(0))
      >>> layer(jnp.ones((2, 8, 8, 4))).shape, layer.kernel.shape
      ((2, 8, 8, 8), (7, 7, 1, 8))
    """

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self._setup(_Builder(self, rngs), *self._counts("in_features"))

    def __call__(self, x: Array, segment_ids: Array | None = None) -> Array:
        """`segment_ids` keeps packed sequences apart, as in `jaxdeform.depthwise_conv`."""
        self._expect("x", x)
        return self._forward(self, x, segment_ids)


@dataclasses.dataclass(eq=False, repr=False)
class Normalize(_Module, normalize.Normalize, _OptionalIn):
    """`jaxdeform.normalize` on `(..., in_features)`, with a learned scale if asked.

    Only a scale needs `rngs`, and `in_features` unless it is `channel_shared`. The other fields are
    those of `jaxdeform.linen.Normalize`.

    Example:
      >>> jd.nnx.Normalize(4, use_scale=True, rngs=nnx.Rngs(0))(jnp.ones((1, 4))).tolist()
      [[0.5, 0.5, 0.5, 0.5]]
    """

    def __post_init__(self, rngs: Any) -> None:
        if self.use_scale and rngs is None:
            raise TypeError("use_scale makes a parameter, so it needs rngs.")
        if self.use_scale and not self.channel_shared:
            checks.positive("in_features", self.in_features)
        self._setup(_Builder(self, rngs), self.in_features or 1)

    def __call__(self, x: Array) -> Any:
        if self.in_features is not None:
            self._expect("x", x)
        return self._forward(self, x)


@dataclasses.dataclass(eq=False, repr=False)
class UpsampleNearest(_Module, rearrange.UpsampleNearest):
    """`jaxdeform.upsample_nearest`, from `(..., *image, C)` to `(..., *size, C)`.

    Example:
      >>> jd.nnx.UpsampleNearest(2)(jnp.ones((1, 3, 4, 5))).shape
      (1, 6, 8, 5)
    """

    def __post_init__(self) -> None:
        self._check()

    def __call__(self, x: Array) -> Array:
        return self._forward(x)


@dataclasses.dataclass(eq=False, repr=False)
class BlockExpand(_Module, rearrange.BlockExpand):
    """`jaxdeform.block_expand`, from `(..., *image, C)` to `(..., *out, C * K)`.

    With `sequence`, it returns what `jaxdeform.block_sequence` does.

    Example:
      >>> jd.nnx.BlockExpand((2, 2), strides=2)(jnp.ones((1, 4, 6, 3))).shape
      (1, 2, 3, 12)
    """

    def __post_init__(self) -> None:
        self._check()

    def __call__(self, x: Array) -> Any:
        return self._forward(x)
