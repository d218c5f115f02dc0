"""`depthwise_conv`'s two passes."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxdeform._ops.depthwise_conv import kernels, reference, shifts
from jaxdeform._ops.depthwise_conv.config import select
from jaxdeform._ops.depthwise_conv.tiling import Config
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import AsIfLarge, Op, Spec
from jaxdeform._shapes.window import Window

# Below this many products, XLA's convolution is done in milliseconds, and compiles sooner.
_FEWEST_FOR_SHIFTS = 2**20


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Op):
    window: Window

    name = "depthwise_conv"
    parameters = (1,)
    linear = (0, 1)

    def reference(self, x: Array, kernel: Array) -> list[Array]:
        return [reference.depthwise_conv(self.window, x, kernel)]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        """XLA's grouped convolution is tens of times slower on a CPU than shifted slices."""
        x, kernel = operands
        convolution = functools.partial(self.batched_reference, batch_axes)
        products = math.prod((*x.shape[:batch_axes], *self.window.output, *kernel.shape))
        # The slices need fixed sizes, and have no rule for a sharding that is part of a type.
        typed = any(jax.typeof(array).sharding.mesh.explicit_axes for array in operands)
        if typed or any(map(is_symbolic_dim, (*x.shape, products))):
            return convolution(x, kernel)
        if products < _FEWEST_FOR_SHIFTS and not form:
            return convolution(x, kernel)

        def slices(x: Array, kernel: Array) -> list[Array]:
            return [shifts.depthwise_conv(self.window, x, kernel)]

        either = functools.partial(lax.platform_dependent, cpu=slices, default=convolution)
        return jax.checkpoint(either)(x, kernel)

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
