"""ResNet-D: its stem is three 3x3 convolutions, and its shortcuts average before they shrink."""

from flax import nnx
from jax import Array

from .config import Config
from .layers import ConvNorm


class Block(nnx.Module):
    def __init__(
        self, config: Config, inputs: int, width: int, stride: int, first: bool, rngs: nnx.Rngs
    ) -> None:
        thin, frozen = width // 4, config.frozen_norms
        if config.bottleneck:
            shapes = [(inputs, thin, 1, 1), (thin, thin, 3, stride), (thin, width, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.layer = nnx.List(ConvNorm(*shape, frozen=frozen, rngs=rngs) for shape in shapes)
        projects = (inputs != width or stride > 1) if config.bottleneck else first
        self.shortcut = ConvNorm(inputs, width, frozen=frozen, rngs=rngs) if projects else None
        self.stride = stride

    def __call__(self, x: Array) -> Array:
        y = self.layer[0](x)
        for layer in self.layer[1:]:
            y = layer(nnx.relu(y))
        if self.stride == 2:
            x = nnx.avg_pool(x, (2, 2), (2, 2))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class Backbone(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        half, inputs = config.stem // 2, config.stem
        shapes = (3, half, 3, 2), (half, half, 3, 1), (half, inputs, 3, 1)
        self.stem = nnx.List(ConvNorm(*s, frozen=config.frozen_norms, rngs=rngs) for s in shapes)
        self.stages = nnx.List[nnx.Sequential]()
        for stage, width in enumerate(config.stage_widths):
            first = Block(config, inputs, width, 2 if stage else 1, True, rngs)
            more = config.stage_depths[stage] - 1
            rest = (Block(config, width, width, 1, False, rngs) for _ in range(more))
            self.stages.append(nnx.Sequential(first, *rest))
            inputs = width

    def __call__(self, x: Array) -> list[Array]:
        """The maps at strides 8, 16 and 32."""
        for layer in self.stem:
            x = nnx.relu(layer(x))
        maps = [nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-3:]
