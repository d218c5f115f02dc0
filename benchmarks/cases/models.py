"""Whole models in Flax, with float32 parameters.

Each takes its special layers from `layers`, which holds jaxdeform's or plain Flax ones. Both have
the same parameters, which `torch_models` reads too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import jaxdeform as jd
from benchmarks.cases import plain
from benchmarks.cases.inputs import along_last, pixel_centres
from benchmarks.cases.sampling import Levels

HEADS, POINTS = 8, 4


class PlainDeformConv(nn.Module):
    features: int
    kernel_size: tuple[int, int]
    strides: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = *self.kernel_size, x.shape[-1], self.features
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape).astype(self.dtype)
        predict = nn.Conv(27, self.kernel_size, self.strides, 1, dtype=self.dtype, name="offset")
        offset, logits = jnp.split(predict(x).astype(jnp.float32), [18], -1)
        return plain.deform_conv(x, offset, kernel, 2 * nn.sigmoid(logits), self.strides)


class PlainDeformAttention(nn.Module):
    features: int
    num_levels: int
    dtype: Any

    @nn.compact
    def __call__(self, query: Array, reference: Array, value: Array, levels: Levels) -> Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        heads, points = (*query.shape[:2], HEADS), self.num_levels * POINTS
        value = dense(self.features, name="value_proj")(value).reshape(*value.shape[:2], HEADS, -1)
        offsets = dense(2 * HEADS * points, name="sampling_offsets")(query).astype(jnp.float32)
        offsets = offsets.reshape(*heads, self.num_levels, POINTS, 2)
        sizes = along_last([[level[::-1]] for level in levels], offsets)
        locations = reference[:, :, None, :, None] + offsets / sizes
        logits = dense(HEADS * points, name="attention_weights")(query).astype(jnp.float32)
        weights = nn.softmax(logits.reshape(*heads, points)).reshape(offsets.shape[:-1])
        y = plain.deform_attention(value, locations, weights, levels)
        return dense(self.features, name="output_proj")(y)


@dataclasses.dataclass(frozen=True)
class Layers:
    deform_conv: Callable[..., Any]
    deform_attention: Callable[..., Any]
    depthwise_conv: Callable[..., Any]


def our_layers(implementation: Any) -> Layers:
    def layer(kind: Any, **fields: Any) -> Any:
        return functools.partial(kind, implementation=implementation, **fields)

    depthwise = layer(jd.linen.DepthwiseConv, kernel_size=(7, 7))
    return Layers(
        layer(jd.linen.DeformConv, padding=1, use_bias=False),
        layer(jd.linen.DeformAttention, num_heads=HEADS, num_points=POINTS),
        lambda _, **fields: depthwise(**fields),
    )


PLAIN_LAYERS = Layers(
    PlainDeformConv,
    PlainDeformAttention,
    lambda width, **fields: nn.Conv(width, (7, 7), feature_group_count=width, **fields),
)


class ResNet(nn.Module):
    """A detector's backbone: DCNv2 from the second stage on, and frozen batch statistics."""

    dtype: Any
    layers: Layers
    stages: tuple[tuple[int, int], ...] = ((64, 3), (128, 4), (256, 6), (512, 3))  # width, blocks

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def conv(name: str, x: Array, width: int, size: int, stride: int = 1) -> Array:
            fields: Any = {"use_bias": False, "dtype": self.dtype, "name": name}
            return norm(name, nn.Conv(width, (size, size), stride, size // 2, **fields)(x))

        def deform(name: str, x: Array, width: int, size: int, stride: int) -> Array:
            layer = self.layers.deform_conv(
                width, (size, size), stride, dtype=self.dtype, name=name
            )
            return norm(name, layer(x))

        def norm(name: str, x: Array) -> Array:
            return nn.BatchNorm(use_running_average=True, dtype=self.dtype, name=f"{name}_norm")(x)

        x = nn.relu(conv("stem", x, self.stages[0][0], 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, (width, blocks) in enumerate(self.stages):
            for block in range(blocks):
                name, stride = f"{stage}_{block}", 2 if stage and not block else 1
                y = nn.relu(conv(f"{name}_reduce", x, width, 1))
                y = nn.relu((deform if stage else conv)(f"{name}_middle", y, width, 3, stride))
                y = conv(f"{name}_expand", y, 4 * width, 1)
                x = nn.relu(y + (x if block else conv(f"{name}_skip", x, 4 * width, 1, stride)))
        return x


class Encoder(nn.Module):
    """Deformable DETR's, in which every pixel of every level is a query."""

    dtype: Any
    layers: Layers
    levels: Levels
    depth: int = 6

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        width, fields = x.shape[-1], {"num_levels": len(self.levels), "dtype": self.dtype}
        reference = jnp.broadcast_to(pixel_centres(self.levels)[:, None], (*x.shape[:2], 1, 2))
        for i in range(self.depth):
            attention = self.layers.deform_attention(width, **fields, name=f"{i}_attention")
            x = norm(name=f"{i}_attention_norm")(x + attention(x, reference, x, self.levels))
            hidden = nn.relu(dense(4 * width, name=f"{i}_expand")(x))
            x = norm(name=f"{i}_norm")(x + dense(width, name=f"{i}_reduce")(hidden))
        return x


class ConvNeXt(nn.Module):
    dtype: Any
    layers: Layers
    stages: tuple[tuple[int, int], ...] = ((96, 3), (192, 3), (384, 9), (768, 3))  # width, blocks

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        for stage, (width, blocks) in enumerate(self.stages):
            size, between = 2 if stage else 4, norm(name=f"{stage}_norm")
            down = nn.Conv(
                width, (size, size), size, "VALID", dtype=self.dtype, name=f"{stage}_down"
            )
            x = down(between(x)) if stage else between(down(x))
            for block in range(blocks):
                name = f"{stage}_{block}"
                y = self.layers.depthwise_conv(width, dtype=self.dtype, name=f"{name}_window")(x)
                y = dense(4 * width, name=f"{name}_expand")(norm(name=f"{name}_norm")(y))
                y = dense(width, name=f"{name}_reduce")(nn.gelu(y, approximate=False))
                scale = self.param(f"{name}_scale", nn.initializers.ones, (width,))
                x = x + along_last(scale, y).astype(y.dtype) * y
        return dense(1000, name="head")(norm(name="norm")(x.mean((1, 2))))
