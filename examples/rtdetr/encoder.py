"""The hybrid encoder: attention within the coarsest map, then convolutions across the three."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jaxdeform as jd

from .config import Config
from .layers import ConvNorm, layer_norm


def positions(height: int, width: int, channels: int) -> np.ndarray:
    """For each pixel, the sines and cosines of its row, and then those of its column."""
    frequencies = 1e-4 ** np.linspace(0, 1, channels // 4, endpoint=False)
    rows, columns = np.indices((height, width)).reshape(2, -1, 1) * frequencies
    return np.hstack([np.sin(rows), np.cos(rows), np.sin(columns), np.cos(columns)])


class Attention(nnx.Module):
    """A transformer layer over the pixels of a map."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, heads, hidden = config.encoder_width, config.encoder_heads, config.encoder_hidden
        self.self_attn = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.self_attn_layer_norm = layer_norm(width, rngs)
        self.fc1 = nnx.Linear(width, hidden, rngs=rngs)
        self.fc2 = nnx.Linear(hidden, width, rngs=rngs)
        self.final_layer_norm = layer_norm(width, rngs)

    def __call__(self, pixels: Array) -> Array:
        x = pixels.reshape(len(pixels), -1, pixels.shape[-1])
        placed = x + jnp.asarray(positions(*pixels.shape[1:]), x.dtype)
        x = self.self_attn_layer_norm(x + self.self_attn(placed, placed, x))
        x = self.final_layer_norm(x + self.fc2(nnx.gelu(self.fc1(x), approximate=False)))
        return x.reshape(pixels.shape)


class RepVGG(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.conv2 = (ConvNorm(width, width, size, rngs=rngs) for size in (3, 1))

    def __call__(self, x: Array) -> Array:
        return nnx.silu(self.conv1(x) + self.conv2(x))


class Fusion(nnx.Module):
    """Makes one map from two of the same size."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width = config.encoder_width
        hidden = int(width * config.fusion_expansion)
        self.conv1, self.conv2 = (ConvNorm(2 * width, hidden, rngs=rngs) for _ in range(2))
        self.bottlenecks = nnx.List(RepVGG(hidden, rngs) for _ in range(config.fusion_depth))
        self.conv3 = ConvNorm(hidden, width, rngs=rngs) if hidden != width else None

    def __call__(self, *maps: Array) -> Array:
        both = jnp.concatenate(maps, -1)
        x = nnx.silu(self.conv1(both))
        for block in self.bottlenecks:
            x = block(x)
        x += nnx.silu(self.conv2(both))
        return nnx.silu(self.conv3(x)) if self.conv3 else x


class Encoder(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width = config.encoder_width
        self.inputs = nnx.List(ConvNorm(n, width, rngs=rngs) for n in config.stage_widths[-3:])
        self.attention = Attention(config, rngs)
        self.lateral_convs = nnx.List(ConvNorm(width, width, rngs=rngs) for _ in range(2))
        self.fpn_blocks = nnx.List(Fusion(config, rngs) for _ in range(2))
        self.downsample_convs = nnx.List(ConvNorm(width, width, 3, 2, rngs=rngs) for _ in range(2))
        self.pan_blocks = nnx.List(Fusion(config, rngs) for _ in range(2))

    def __call__(self, maps: list[Array]) -> list[Array]:
        fine, middle, coarse = (project(x) for project, x in zip(self.inputs, maps, strict=True))
        coarse = self.attention(coarse)

        coarse = nnx.silu(self.lateral_convs[0](coarse))
        middle = self.fpn_blocks[0](jd.upsample_nearest(coarse, 2), middle)
        middle = nnx.silu(self.lateral_convs[1](middle))
        fine = self.fpn_blocks[1](jd.upsample_nearest(middle, 2), fine)

        middle = self.pan_blocks[0](nnx.silu(self.downsample_convs[0](fine)), middle)
        coarse = self.pan_blocks[1](nnx.silu(self.downsample_convs[1](middle)), coarse)
        return [fine, middle, coarse]
