"""`depthwise_conv`'s two passes."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxdeform._ops.depthwise_conv import kernels, reference
from jaxdeform._ops.depthwise_conv.config import select
from jaxdeform._ops.depthwise_conv.tiling import Config
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Op, Spec
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Op):
    window: Window

    name = "depthwise_conv"
    parameters = (1,)
    linear = (0, 1)

    def reference(self, x: Array, kernel: Array) -> list[Array]:
        return [reference.depthwise_conv(self.window, x, kernel)]

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        return select(self.window, *operands)

    def forward(self, config: Config, x: Array, kernel: Array) -> list[Array]:
        return [kernels.correlate(config, self.window, x, kernel, x.shape[-1], transposed=False)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array | None]:
        (x, kernel), (dy,) = operands, cotangents
        dx = dkernel = None
        if wanted[0]:
            dx = kernels.correlate(config, self.window, dy, kernel, x.shape[-1], transposed=True)
        if wanted[1]:
            dkernel = kernels.kernel_gradient(config, self.window, x, dy)
        return [dx, dkernel]
