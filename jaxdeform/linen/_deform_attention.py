"""Deformable DETR's attention layer."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform import _checks, _layers, deform_attention
from jaxdeform._op import Implementation
from jaxdeform._ops.deform_attention import Method
from jaxdeform._sampler import Border


class DeformAttention(nn.Module):
    """Multi-scale deformable attention, as in Deformable DETR, RT-DETR and D-FINE.

    The linears `sampling_offsets` and `attention_weights` read the query, and a softmax runs over
    all of a head's points. At the start each head looks in a direction of its own.

    Attributes:
      features: the width of the projected value, and of the output.
      num_heads: which must divide `features`.
      num_levels: the number of feature maps.
      num_points: for each head and level; an int, or one for each level.
      offset_scale: with box references, the share of a box's size that the offsets span.
      use_value_proj: whether to apply `value_proj` first. D-FINE does not.
      use_output_proj: whether to apply `output_proj` last. D-FINE does not.
      kernel_init: of the two projections. The other fields are `deform_attention`'s, or Flax's.

    Example:
      >>> layer = jd.linen.DeformAttention(features=16, num_heads=2, num_levels=2)
      >>> query, reference = jnp.ones((1, 5, 16)), jnp.full((1, 5, 1, 2), 0.5)
      >>> value, shapes = jnp.ones((1, 20, 16)), ((4, 4), (2, 2))
      >>> layer.init_with_output(jax.random.key(0), query, reference, value, shapes)[0].shape
      (1, 5, 16)
    """

    features: int
    num_heads: int = 8
    num_levels: int = 4
    num_points: int | Sequence[int] = 4
    offset_scale: float = 0.5
    method: Method = "bilinear"
    border: Border = "zeros"
    use_value_proj: bool = True
    use_output_proj: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = nn.initializers.xavier_uniform()
    bias_init: Initializer = nn.initializers.zeros_init()
    implementation: Implementation = None
    reproducible: bool = True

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
          level_shapes: each level's (H, W), as static ints.
          mask: `(..., sum of H * W)`, true where a value is kept.

        Returns:
          `(..., Q, features)`.
        """
        _checks.divides("num_heads", self.num_heads, self.features, "features")
        levels = _checks.level_shapes(level_shapes)
        if len(levels) != self.num_levels:
            raise ValueError(f"num_levels is {self.num_levels}, but level_shapes is {levels}.")
        points = _checks.level_points("num_points", self.num_points, self.num_levels)
        heads, samples = self.num_heads, self.num_heads * sum(points)

        dense = functools.partial(
            nn.Dense, dtype=self.dtype, param_dtype=self.param_dtype, precision=self.precision
        )
        projection = functools.partial(
            dense, self.features, kernel_init=self.kernel_init, bias_init=self.bias_init
        )
        predictor = functools.partial(dense, kernel_init=nn.initializers.zeros_init())
        directions = nn.initializers.constant(_layers.head_directions(heads, points))

        if self.use_value_proj:
            value = projection(name="value_proj")(value)
        else:
            value = _layers.unprojected("value", value, self.features, self.dtype)
        offsets = predictor(2 * samples, bias_init=directions, name="sampling_offsets")(query)
        weights = _layers.softmax_groups(predictor(samples, name="attention_weights")(query), heads)
        locations = _layers.locations(reference, offsets, levels, points, self.offset_scale)
        y = deform_attention(
            _layers.value_heads(value, mask, heads),
            levels,
            locations,
            weights.reshape(locations.shape[:-1]),
            points=points,
            method=self.method,
            border=self.border,
            implementation=self.implementation,
            reproducible=self.reproducible,
        )
        return projection(name="output_proj")(y) if self.use_output_proj else y
