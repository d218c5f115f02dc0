"""The layers' arithmetic, apart from how a framework holds their parameters."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._op import widen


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
