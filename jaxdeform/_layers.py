"""The layers' arithmetic, apart from how a framework holds their parameters."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdeform._indexing import Shape
from jaxdeform._op import widen
from jaxdeform._window import Window


def offset_and_mask(
    predicted: Array,
    offset_channels: int,
    mask_scale: float,
    max_offset: float | None,
    base_offset: Array | None,
) -> tuple[Array, Array | None]:
    """Splits a predictor's channels into offsets and, if any are left, a mask."""
    offset, logits = jnp.split(widen(predicted), [offset_channels], axis=-1)
    if max_offset is not None:
        offset = max_offset * jnp.tanh(offset)
    if base_offset is not None:
        base_offset = jnp.asarray(base_offset)
        sizes = zip(base_offset.shape[::-1], offset.shape[::-1], strict=False)
        if base_offset.ndim > offset.ndim or any(a not in (1, b) for a, b in sizes):
            raise ValueError(
                f"base_offset must broadcast to the offsets' shape {offset.shape}, "
                f"but its shape is {base_offset.shape}."
            )
        offset = offset + jnp.broadcast_to(base_offset, offset.shape)
    return offset, mask_scale * jax.nn.sigmoid(logits) if logits.shape[-1] else None


def rescale(y: Array, scale: Array | None) -> Array:
    if scale is None:
        return y
    return (widen(y) * lax.broadcast_to_rank(widen(scale), y.ndim)).astype(y.dtype)


def softmax_groups(logits: Array, groups: int) -> Array:
    """A softmax over each of `groups` equal parts of the last axis, in float32 at least."""
    parts = widen(logits).reshape(*logits.shape[:-1], groups, logits.shape[-1] // groups)
    return jax.nn.softmax(parts).reshape(logits.shape)


def centres(window: Window, x: Array) -> Array:
    """The pixel at the centre of each window, or zero where that is in the padding."""
    for axis, (size, out) in enumerate(zip(window.image, window.output, strict=True)):
        pixels = window.position(axis, np.arange(out), 0) + window.centre[axis]
        if not np.array_equal(pixels, np.arange(size)):
            # Not a pad and a strided slice: XLA aborts when it fuses those into a GPU product.
            pixels = np.where(pixels < 0, size, pixels)
            x = jnp.take(x, pixels, axis - window.rank - 1, mode="fill", fill_value=0)
    return x


def blend_groups(a: Array, b: Array, logits: Array) -> Array:
    """Moves each group of channels from `a` towards `b`, by the sigmoid of its logit."""
    share = jnp.repeat(jax.nn.sigmoid(widen(logits)), a.shape[-1] // logits.shape[-1], axis=-1)
    return (a * (1 - share) + b * share).astype(a.dtype)


def unprojected(name: str, x: Array, features: int, dtype: DTypeLike | None) -> Array:
    """An input that stands in for its own projection."""
    if x.shape[-1] != features:
        raise ValueError(
            f"Without a projection, {name} must have {features} channels, as features says, but "
            f"its shape is {x.shape}."
        )
    return x.astype(dtype or x.dtype)


def value_heads(value: Array, mask: Array | None, heads: int) -> Array:
    """`(..., pixels, heads, depth)`, with zeros where `mask` is false."""
    if mask is not None:
        if mask.shape != value.shape[:-1]:
            raise ValueError(f"mask must have shape {value.shape[:-1]}, but it has {mask.shape}.")
        value = jnp.where(mask[..., None], value, 0)
    return value.reshape(*value.shape[:-1], heads, value.shape[-1] // heads)


def head_directions(heads: int, points: Sequence[int]) -> np.ndarray:
    """Deformable DETR's first offsets: a ray for each head, with a point on each square ring."""
    angles = 2 * np.pi * np.arange(heads) / heads
    rays = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    rays /= np.abs(rays).max(axis=-1, keepdims=True)
    rings = np.concatenate([np.arange(count) + 1 for count in points])
    return np.einsum("ha,p->hpa", rays, rings).ravel()


def locations(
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
        values = np.repeat(values, points, axis=0)
        return lax.broadcast_to_rank(jnp.asarray(values, offsets.dtype), offsets.ndim)

    if tail[1] == 2:
        return reference + offsets / per_point([level[::-1] for level in levels])
    spans = reference[..., 2:] * per_point([[scale / count] for count in points])
    return reference[..., :2] + offsets * spans
