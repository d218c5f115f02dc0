"""Layers that only move values around, and so have no parameters."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
from jax import Array

from jaxdeform import block_expand, block_sequence, upsample_nearest
from jaxdeform._op import Implementation
from jaxdeform._ops.block_expand import Order
from jaxdeform._window import Padding, Steps


class UpsampleNearest(nn.Module):
    """`jaxdeform.upsample_nearest`, from `(..., *image, C)` to `(..., *size, C)`.

    Example:
      >>> jd.linen.UpsampleNearest(2).apply({}, jnp.ones((1, 3, 4, 5))).shape
      (1, 6, 8, 5)
    """

    factor: int | Sequence[int] | None = None
    size: Sequence[int] | None = None
    implementation: Implementation = None

    def __call__(self, x: Array) -> Array:
        return upsample_nearest(x, self.factor, size=self.size, implementation=self.implementation)


class BlockExpand(nn.Module):
    """`jaxdeform.block_expand`, from `(..., *image, C)` to `(..., *out, C * K)`.

    With `sequence`, it returns what `jaxdeform.block_sequence` does.

    Example:
      >>> jd.linen.BlockExpand((2, 2), strides=2).apply({}, jnp.ones((1, 4, 6, 3))).shape
      (1, 2, 3, 12)
    """

    block: Sequence[int]
    strides: Steps = 1
    padding: Padding = 0
    kernel_dilation: Steps = 1
    ceil_mode: bool = True
    order: Order = "channel"
    sequence: bool = False
    implementation: Implementation = None

    def __call__(self, x: Array) -> Any:
        return (block_sequence if self.sequence else block_expand)(
            x,
            self.block,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            ceil_mode=self.ceil_mode,
            order=self.order,
            implementation=self.implementation,
        )
