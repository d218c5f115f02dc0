"""`depthwise_conv`'s two passes."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import Array, lax

from jaxdeform._ops.depthwise_conv import fused_backward, kernels, reference, shifts
from jaxdeform._ops.depthwise_conv.config import Config, select, takes_shifts
from jaxdeform._ops.depthwise_conv.epilogue import Epilogue
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.tensor_cores import kernels as tensor_cores
from jaxdeform._ops.depthwise_conv.tiling import InRegisters
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import AsIfLarge, Op, Spec, widen
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Op):
    """Takes `x` and `kernel`. With an activation it may also take a bias, in the sums' dtype."""

    window: Window
    activation: Activation = None

    name = "depthwise_conv"
    parameters = (1, 2)
    gathers = True

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [] if self.activation else [(0,), (1,)]

    def reference(self, x: Array, kernel: Array, bias: Array | None = None) -> list[Array]:
        sums = reference.depthwise_conv(self.window, x, kernel)
        return [reference.activate(self.activation, sums, bias).astype(x.dtype)]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        """Taps that only read padding cost nothing, and a CPU may take shifted slices."""
        window, taps = self.window.cropped()
        operands = operands[0], operands[1][taps], *operands[2:]
        cropped = dataclasses.replace(self, window=window)
        convolution = functools.partial(cropped.batched_reference, batch_axes)
        if not takes_shifts(window, operands[0], operands[1], as_if_large=bool(form)):
            return convolution(*operands)

        def slices(x: Array, kernel: Array, bias: Array | None = None) -> list[Array]:
            sums = shifts.depthwise_conv(window, x, kernel)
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
        (x, kernel, *bias), (dy,), route = operands, cotangents, config.backward
        dz = dy  # the gradient to the sums
        if self.activation:
            epilogue = Epilogue(self.activation, bias[0] if bias else None, dy)
            if isinstance(route, fused_backward.ThroughActivation):
                return fused_backward.gradients(route, self.window, wanted, x, kernel, epilogue)
            dz = self._correlate(config, x, kernel, epilogue).reshape(dy.shape)
        dx = dkernel = dbias = None
        match route:
            case tensor_cores.OnTensorCores():
                dx, dkernel = tensor_cores.gradients(route, self.window, wanted, x, kernel, dz)
            case kernels.BothGradients():
                dx, dkernel = kernels.both_gradients(route, self.window, x, kernel, dz)
            case InRegisters():
                if wanted[0]:
                    dx = kernels.correlate(route, self.window, dz, kernel, x.shape[-1], True)
                if wanted[1]:
                    dkernel = kernels.kernel_gradient(route, self.window, x, dz)
        if bias and wanted[2]:
            dbias = widen(dz).sum(range(dz.ndim - 1))
        return [dx, dkernel, dbias]

    def _correlate(
        self, config: Config, x: Array, kernel: Array, epilogue: Epilogue | None
    ) -> Array:
        route = config.forward
        if isinstance(route, InRegisters):
            return kernels.correlate(route, self.window, x, kernel, x.shape[-1], False, epilogue)
        return tensor_cores.correlate(route, self.window, x, kernel, epilogue)
