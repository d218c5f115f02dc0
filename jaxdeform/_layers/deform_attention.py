"""Deformable DETR's attention layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array, lax

from jaxdeform import deform_attention
from jaxdeform._layers.base import (
    Builder,
    Layer,
    check_unprojected,
    softmax_groups,
    xavier_uniform,
    zeros,
)
from jaxdeform._layers.fields import check_computation
from jaxdeform._layers.masks import masked_values
from jaxdeform._ops.deform_attention.api import Method
from jaxdeform._runtime.op import Implementation, widen
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.indexing import Shape
from jaxdeform.points import SamplingPoints
from jaxdeform.points._locate import on_levels


@dataclasses.dataclass(eq=False, repr=False)
class DeformAttention(Layer):
    num_heads: int = 8
    num_levels: int = 4
    num_points: int | Sequence[int] = 4
    offset_scale: float = 0.5
    method: Method | Literal["default"] = "bilinear"
    border: Border = "zeros"
    use_value_proj: bool = True
    use_output_proj: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = xavier_uniform
    bias_init: Initializer = zeros
    implementation: Implementation = None

    def _points(self) -> Shape:
        return checks.level_points("num_points", self.num_points, self.num_levels)

    def _method(self) -> Method:
        return "bilinear" if self.method == "default" else self.method  # transformers' name for it

    def _setup(self, add: Builder, channels: int, features: int, value_channels: int) -> None:
        checks.divides("num_heads", self.num_heads, features, "features")
        checks.positive("num_levels", self.num_levels)
        checks.number("offset_scale", self.offset_scale)
        checks.one_of("method", self._method(), get_args(Method))
        checks.one_of("border", self.border, get_args(Border))
        check_computation(self, self.precision)
        if not self.use_value_proj:
            check_unprojected("value", value_channels, features)
        samples = self.num_heads * sum(self._points())
        rays = jax.nn.initializers.constant(_head_directions(self.num_heads, self._points()))
        inits = {"kernel_init": self.kernel_init, "bias_init": self.bias_init}

        if self.use_value_proj:
            add.dense("value_proj", value_channels, features, **inits)
        else:
            add.absent("value_proj")
        add.dense("sampling_offsets", channels, 2 * samples, kernel_init=zeros, bias_init=rays)
        add.dense("attention_weights", channels, samples, kernel_init=zeros)
        if self.use_output_proj:
            add.dense("output_proj", features, features, **inits)
        else:
            add.absent("output_proj")

    def _forward(
        self,
        parts: Any,
        query: Array,
        reference: Array,
        value: Array,
        level_shapes: Sequence[Sequence[int]],
        mask: Array | None,
    ) -> Array:
        query, reference, value = as_array(query), as_array(reference), as_array(value)
        levels, points = checks.level_shapes(level_shapes), self._points()
        if len(levels) != self.num_levels:
            raise ValueError(f"num_levels is {self.num_levels}, but level_shapes is {levels}.")
        if self.use_value_proj:
            value = parts.value_proj(value)
        value = _value_heads(value.astype(self.dtype or value.dtype), mask, self.num_heads)
        offsets = parts.sampling_offsets(query)
        locations = _locations(reference, offsets, levels, points, self.offset_scale)
        checks.fine_enough("reference", reference, [size for level in levels for size in level])
        weights = softmax_groups(parts.attention_weights(query), self.num_heads)
        weights = weights.reshape(locations.shape[:-1])

        def locate() -> SamplingPoints:
            sampler = LevelSampler.of(levels, self.border, self._method(), points)
            anchors = _locations(reference, jnp.zeros_like(offsets), levels, points, 0)
            return on_levels(sampler, locations, anchors, weights)

        y = deform_attention(
            value,
            levels,
            locations,
            weights,
            points=points,
            method=self._method(),
            border=self.border,
            implementation=self.implementation,
        )
        self._sow_points(locate)
        return parts.output_proj(y) if self.use_output_proj else y


def _value_heads(value: Array, mask: Array | None, heads: int) -> Array:
    """`(..., pixels, heads, depth)`, with zeros where `mask` is false."""
    value = value if mask is None else masked_values(value, mask)
    return value.reshape(*value.shape[:-1], heads, value.shape[-1] // heads)


def _head_directions(heads: int, points: Sequence[int]) -> np.ndarray:
    """Deformable DETR's first offsets: a ray for each head, with a point on each square ring."""
    angles = 2 * np.pi * np.arange(heads) / heads
    rays = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    rays /= np.abs(rays).max(axis=-1, keepdims=True)
    rings = np.concatenate([np.arange(count) + 1 for count in points])
    return np.einsum("ha,p->hpa", rays, rings).ravel()


def _locations(
    reference: Array, offsets: Array, levels: Sequence[Shape], points: Sequence[int], scale: float
) -> Array:
    """`(..., Q, heads, all points, 2)` in float32 at least, from `(..., Q, channels)` offsets."""
    queries, tail = offsets.shape[:-1], reference.shape[offsets.ndim - 1 :]
    tails = [(count, numbers) for count in (len(levels), 1) for numbers in (2, 4)]
    if reference.shape[:-2] != queries or tail not in tails:
        raise ValueError(
            f"reference must have the query's axes {queries}, then {len(levels)} levels or 1, then "
            f"2 or 4 numbers, but its shape is {reference.shape}."
        )
    offsets = widen(offsets).reshape(
        *queries, offsets.shape[-1] // (2 * sum(points)), sum(points), 2
    )
    reference = jnp.broadcast_to(widen(reference), (*queries, len(levels), tail[1]))
    reference = jnp.repeat(reference, np.array(points), axis=-2)[..., None, :, :]

    def per_point(values: Any) -> Array:
        rows = [row for row, count in zip(values, points, strict=True) for _ in range(count)]
        return lax.broadcast_to_rank(jnp.array(rows, offsets.dtype), offsets.ndim)

    if tail[1] == 2:
        return reference + offsets / per_point([level[::-1] for level in levels])
    spans = reference[..., 2:] * per_point([[scale / count] for count in points])
    return reference[..., :2] + offsets * spans
