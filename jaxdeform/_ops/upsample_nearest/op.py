"""`upsample_nearest`'s two passes."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxdeform._ops.upsample_nearest import kernels, reference
from jaxdeform._ops.upsample_nearest.config import select
from jaxdeform._ops.upsample_nearest.kernels import Config
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Op, Spec
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class UpsampleNearest(Op):
    size: Shape

    name = "upsample_nearest"
    linear = ((0,),)
    recomputes = False

    def reference(self, x: Array) -> list[Array]:
        return [reference.upsample_nearest(x, self.size)]

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        return select(*operands)

    def forward(self, config: Config, x: Array) -> list[Array]:
        return [kernels.upsample(config, x, self.size)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        return [kernels.gradient(config, cotangents[0], operands[0].shape[1:-1])]
