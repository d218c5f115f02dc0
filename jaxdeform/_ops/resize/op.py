"""`resize`'s two passes."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxdeform._ops.resize import kernels, reference
from jaxdeform._ops.resize.config import Config, Step, select
from jaxdeform._ops.resize.taps import Scaling
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Op, Spec, widen


@dataclasses.dataclass(frozen=True)
class Resize(Op):
    scalings: tuple[Scaling, ...]

    name = "resize"
    linear = ((0,),)
    gathers = True
    recomputes = False

    def reference(self, x: Array) -> list[Array]:
        return [reference.scale(x, self.scalings)]

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        return select(operands[0], self.scalings)

    def forward(self, config: Config, x: Array) -> list[Array]:
        return [_in_steps(config.forward, self.scalings, x)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        return [_in_steps(config.backward, [each.T for each in self.scalings], cotangents[0])]


def _in_steps(steps: Sequence[Step], scalings: Sequence[Scaling], x: Array) -> Array:
    """What lies between two steps is float32."""
    y = x
    for step in steps:
        taps, first = [scalings[axis].taps() for axis in step.axes], step.axes[0] + 1
        if step.strips is None:
            y = reference.along(taps[0], widen(y), first)
            continue
        before, after = y.shape[:first], y.shape[first + len(taps) :]
        image = y.reshape(math.prod(before), y.shape[first], -1, math.prod(after))
        y = kernels.scale(step.strips, image, taps, x.dtype if step == steps[-1] else jnp.float32)
        y = y.reshape(*before, *(len(each.pixels) for each in taps), *after)
    return y.astype(x.dtype)
