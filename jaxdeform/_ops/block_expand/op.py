"""The passes of `block_expand` and `block_shrink`, each of which is the other's transpose."""

import dataclasses
import functools
from collections.abc import Sequence

from jax import Array, lax

from jaxdeform._ops.block_expand import kernels, reference
from jaxdeform._ops.block_expand.config import Config, select, takes_gather
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import AsIfLarge, Op, Spec
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class _BlockOp(Op):
    window: Window
    by_channel: bool

    linear = ((0,),)
    gathers = True
    recomputes = False


@dataclasses.dataclass(frozen=True)
class BlockExpand(_BlockOp):
    name = "block_expand"

    def reference(self, x: Array) -> list[Array]:
        return [reference.expand(self.window, self.by_channel, x)]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        definition = functools.partial(self.batched_reference, batch_axes)
        if not takes_gather(self.window, self.by_channel, *operands):
            return definition(*operands)
        gather = self.over_batch(lambda x: [reference.expand_by_gather(self.window, x)], batch_axes)
        on_cpu = gather if form and not form.on_cpu else definition
        return lax.platform_dependent(*operands, cpu=on_cpu, default=gather)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        (x,) = operands
        return select(self.window, self.by_channel, x.shape[-1], x.dtype)

    def forward(self, config: Config, x: Array) -> list[Array]:
        return [kernels.expand(config.expand, self.window, self.by_channel, x)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        return [kernels.shrink(config.shrink, self.window, self.by_channel, *cotangents)]


@dataclasses.dataclass(frozen=True)
class BlockShrink(_BlockOp):
    name = "block_shrink"

    def reference(self, blocks: Array) -> list[Array]:
        return [reference.shrink(self.window, self.by_channel, blocks)]

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        (blocks,) = operands
        channels = blocks.shape[-1] // self.window.taps
        return select(self.window, self.by_channel, channels, blocks.dtype)

    def forward(self, config: Config, blocks: Array) -> list[Array]:
        return [kernels.shrink(config.shrink, self.window, self.by_channel, blocks)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        return [kernels.expand(config.expand, self.window, self.by_channel, *cotangents)]
