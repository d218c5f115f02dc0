"""Layers that only move values around, and so have no parameters."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

from jax import Array

from jaxdeform import block_expand, block_sequence, upsample_nearest
from jaxdeform._layers.base import Layer
from jaxdeform._layers.fields import check_window
from jaxdeform._ops.block_expand.api import Order, check_padding
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.window import Padding, Steps, image_size, window_size


@dataclasses.dataclass(eq=False, repr=False)
class UpsampleNearest(Layer):
    factor: int | Sequence[int] | None = None
    size: Sequence[int] | None = None
    implementation: Implementation = None

    def _check(self) -> None:
        # With neither, an NNX layer can still be given its size before each call.
        factor, size = self.factor, self.size
        if factor is not None and size is not None:
            raise ValueError(f"Give either factor or size. Got factor={factor!r}, size={size!r}.")
        if factor is not None:
            window_size("factor", factor if isinstance(factor, Sequence) else [factor] * 2)
        if size is not None:
            image_size("size", size)
        check_implementation(self.implementation)

    def _forward(self, x: Array) -> Array:
        x = as_array(x)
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

    def _check(self) -> None:
        check_window(self, "block")
        check_padding(self.padding)
        checks.one_of("order", self.order, get_args(Order))
        check_implementation(self.implementation)

    def _forward(self, x: Array) -> Any:
        return (block_sequence if self.sequence else block_expand)(
            as_array(x),
            self.block,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            ceil_mode=self.ceil_mode,
            order=self.order,
            implementation=self.implementation,
        )
