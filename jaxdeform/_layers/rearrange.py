"""Layers that only move values around, and so have no parameters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxdeform import block_expand, block_sequence, upsample_nearest
from jaxdeform._layers.base import Layer
from jaxdeform._ops.block_expand.api import Order
from jaxdeform._runtime.op import Implementation
from jaxdeform._shapes.window import Padding, Steps


@dataclasses.dataclass(eq=False, repr=False)
class UpsampleNearest(Layer):
    factor: int | Sequence[int] | None = None
    size: Sequence[int] | None = None
    implementation: Implementation = None

    def _forward(self, x: Array) -> Array:
        return upsample_nearest(x, self.factor, size=self.size, implementation=self.implementation)


@dataclasses.dataclass(eq=False, repr=False)
class BlockExpand(Layer):
    block: Sequence[int]
    strides: Steps = 1
    padding: Padding = 0
    kernel_dilation: Steps = 1
    ceil_mode: bool = True
    order: Order = "channel"
    sequence: bool = False
    implementation: Implementation = None

    def _forward(self, x: Array) -> Any:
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
