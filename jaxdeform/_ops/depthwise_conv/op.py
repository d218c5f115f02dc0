"""`depthwise_conv`'s two passes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxdeform._mosaic import compat
from jaxdeform._ops.depthwise_conv import fused_backward, kernels, packing, reference, shifts
from jaxdeform._ops.depthwise_conv.config import Config, select, takes_shifts
from jaxdeform._ops.depthwise_conv.epilogue import Epilogue
from jaxdeform._ops.depthwise_conv.reference import Activation
from jaxdeform._ops.depthwise_conv.tensor_cores import kernels as tensor_cores
from jaxdeform._ops.depthwise_conv.tiling import InRegisters
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import FLOATS, AsIfLarge, Op, Spec, widen
from jaxdeform._runtime.sharding import by_device_count
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Op):
    """Takes `x` and `kernel`, and if `packed` the `first_taps`.

    With an activation it may last take a bias, in the sums' dtype.
    """

    window: Window
    activation: Activation = None
    packed: bool = False

    name = "depthwise_conv"
    dtypes = (*FLOATS, "int32")
    gathers = True

    @property
    def parameters(self) -> tuple[int, ...]:  # type: ignore[override]
        return 1, 2 + self.packed

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [] if self.activation else [(0,), (1,)]

    def reference(self, x: Array, kernel: Array, *rest: Array) -> list[Array]:
        first_taps, bias = self._optional(rest)
        if self.packed:
            sums = packing.depthwise_conv(self.window, x, kernel, first_taps)
        else:
            sums = reference.depthwise_conv(self.window, x, kernel)
        return [reference.activate(self.activation, sums, bias).astype(x.dtype)]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        """Taps that only read padding cost nothing, and a CPU may take shifted slices."""
        if self.packed:  # whose definition is in that form already
            return self.batched_reference(batch_axes, *operands)
        window, taps = self.window.cropped()
        operands = operands[0], operands[1][taps], *operands[2:]
        cropped = dataclasses.replace(self, window=window)
        convolution = functools.partial(cropped.batched_reference, batch_axes)

        def slices(x: Array, kernel: Array, bias: Array | None = None) -> list[Array]:
            sums = shifts.depthwise_conv(window, x, kernel)
            return [reference.activate(self.activation, sums, bias).astype(x.dtype)]

        if any(map(is_symbolic_dim, operands[0].shape)):  # which the slices cannot take
            return convolution(*operands)
        function: Any = convolution
        if not compat.PARTITIONS_GROUPED_CONVOLUTIONS:
            function = functools.partial(by_device_count, one=convolution, several=slices)
        if form or takes_shifts(window, operands[0], operands[1]):
            function = functools.partial(lax.platform_dependent, cpu=slices, default=function)
        return list(jax.checkpoint(function)(*operands))

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        x, kernel, *_ = operands
        return select(self.window, self.activation, self.packed, x, kernel, wanted, device)

    def forward(self, config: Config, x: Array, kernel: Array, *rest: Array) -> list[Array]:
        first_taps, bias = self._optional(rest)
        epilogue = Epilogue(self.activation, bias) if self.activation else None
        return [self._correlate(config, x, kernel, first_taps, epilogue)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array | None]:
        (x, kernel, *rest), (dy,) = operands, cotangents
        first_taps, bias = self._optional(rest)
        wanted = *wanted[:2], bias is not None and wanted[-1]
        epilogue = Epilogue(self.activation, bias, dy)
        dx, dkernel, dbias = self._gradients(config, wanted, x, kernel, first_taps, epilogue)
        return [dx, dkernel, *[None] * self.packed, dbias]

    def _optional(self, rest: Sequence[Array]) -> Sequence[Any]:
        """The first taps and the bias, either of which may be None."""
        return (*[None] * (not self.packed), *rest, None)[:2]

    def _gradients(
        self,
        config: Config,
        wanted: Sequence[bool],
        x: Array,
        kernel: Array,
        first_taps: Array | None,
        epilogue: Epilogue,
    ) -> Sequence[Array | None]:
        route, window, dz = config.backward, self.window, epilogue.dy  # the gradient to the sums
        if isinstance(route, fused_backward.ThroughActivation):
            return fused_backward.gradients(route, window, wanted, x, kernel, first_taps, epilogue)
        if self.activation:
            dz = self._correlate(config, x, kernel, first_taps, epilogue).reshape(dz.shape)
        dx = dkernel = None
        match route:
            case tensor_cores.OnTensorCores():
                dx, dkernel = tensor_cores.gradients(route, window, wanted, x, kernel, dz)
            case kernels.BothGradients():
                dx, dkernel = kernels.both_gradients(route, window, x, kernel, first_taps, dz)
            case InRegisters():
                if wanted[0]:
                    dx = kernels.correlate(route, window, dz, kernel, first_taps, x.shape[-1], True)
                if wanted[1]:
                    dkernel = kernels.kernel_gradient(route, window, x, first_taps, dz)
        return dx, dkernel, widen(dz).sum(range(dz.ndim - 1)) if wanted[2] else None

    def _correlate(
        self,
        config: Config,
        x: Array,
        kernel: Array,
        first_taps: Array | None,
        epilogue: Epilogue | None,
    ) -> Array:
        route, window = config.forward, self.window
        if isinstance(route, tensor_cores.OnTensorCores):
            return tensor_cores.correlate(route, window, x, kernel, epilogue)
        return kernels.correlate(route, window, x, kernel, first_taps, x.shape[-1], False, epilogue)
