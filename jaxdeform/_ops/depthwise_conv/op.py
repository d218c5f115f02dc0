"""`depthwise_conv`'s two passes."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxdeform._ops.depthwise_conv import fused_backward, kernels, reference, shifts
from jaxdeform._ops.depthwise_conv.config import select
from jaxdeform._ops.depthwise_conv.epilogue import Epilogue
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.tensor_cores import kernels as tensor_cores
from jaxdeform._ops.depthwise_conv.tiling import Config
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import AsIfLarge, Op, Spec, widen
from jaxdeform._shapes.window import Window

# Below this many products, XLA's convolution is done in milliseconds, and compiles sooner.
_FEWEST_FOR_SHIFTS = 2**20


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Op):
    """Takes `x` and `kernel`. With an activation it may also take a bias, in the sums' dtype."""

    window: Window
    activation: Activation = None

    name = "depthwise_conv"
    parameters = (1, 2)

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [] if self.activation else [(0,), (1,)]

    def reference(self, x: Array, kernel: Array, bias: Array | None = None) -> list[Array]:
        sums = reference.depthwise_conv(self.window, x, kernel)
        return [reference.activate(self.activation, sums, bias).astype(x.dtype)]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        """XLA's grouped convolution is tens of times slower on a CPU than shifted slices."""
        x, kernel = operands[:2]
        convolution = functools.partial(self.batched_reference, batch_axes)
        products = math.prod((*x.shape[:batch_axes], *self.window.output, *kernel.shape))
        # The slices need fixed sizes, and have no rule for a sharding that is part of a type.
        typed = any(jax.typeof(array).sharding.mesh.explicit_axes for array in operands)
        if typed or any(map(is_symbolic_dim, (*x.shape, products))):
            return convolution(*operands)
        if products < _FEWEST_FOR_SHIFTS and not form:
            return convolution(*operands)

        def slices(x: Array, kernel: Array, bias: Array | None = None) -> list[Array]:
            sums = shifts.depthwise_conv(self.window, x, kernel)
            return [reference.activate(self.activation, sums, bias).astype(x.dtype)]

        either = functools.partial(lax.platform_dependent, cpu=slices, default=convolution)
        return jax.checkpoint(either)(*operands)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        return select(self.window, self.activation, operands[0], operands[1], wanted, device)

    def forward(
        self, config: Config, x: Array, kernel: Array, bias: Array | None = None
    ) -> list[Array]:
        epilogue = Epilogue(self.activation, bias) if self.activation else None
        return [self._correlate(config, x, kernel, epilogue)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array | None]:
        (x, kernel, *bias), (dy,) = operands, cotangents
        dz = dy  # the gradient to the sums
        if self.activation:
            epilogue = Epilogue(self.activation, bias[0] if bias else None, dy)
            if config.fused_backward:
                return fused_backward.gradients(config, self.window, wanted, x, kernel, epilogue)
            dz = self._correlate(config, x, kernel, epilogue).reshape(dy.shape)
        dx = dkernel = dbias = None
        if plan := config.backward:
            dx, dkernel = tensor_cores.gradients(plan, self.window, wanted, x, kernel, dz)
        elif config.both_gradients:
            dx, dkernel = kernels.both_gradients(config, self.window, x, kernel, dz)
        else:
            if wanted[0]:
                dx = kernels.correlate(config, self.window, dz, kernel, x.shape[-1], True)
            if wanted[1]:
                dkernel = kernels.kernel_gradient(config, self.window, x, dz)
        if bias and wanted[2]:
            dbias = widen(dz).sum(range(dz.ndim - 1))
        return [dx, dkernel, dbias]

    def _correlate(
        self, config: Config, x: Array, kernel: Array, epilogue: Epilogue | None
    ) -> Array:
        if config.forward:
            return tensor_cores.correlate(config.forward, self.window, x, kernel, epilogue)
        return kernels.correlate(config, self.window, x, kernel, x.shape[-1], False, epilogue)
