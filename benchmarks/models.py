"""Two whole models in Flax, with float32 parameters and deformable layers."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdeform as jd
from benchmarks.sampling import pixel_centres


class ResNet50(nn.Module):
    """A detector's backbone: DCNv2 in stages 3 to 5, and batch statistics that are frozen."""

    dtype: Any
    implementation: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        deform = functools.partial(
            jd.linen.DeformConv,
            use_bias=False,
            dtype=self.dtype,
            implementation=self.implementation,
        )
        norm = functools.partial(nn.BatchNorm, use_running_average=True, dtype=self.dtype)

        x = nn.relu(norm()(conv(64, (7, 7), 2, padding=3)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], start=2):
            middle = conv if stage == 2 else deform
            for block in range(blocks):
                stride = 2 if stage > 2 and block == 0 else 1
                y = nn.relu(norm()(conv(width, (1, 1))(x)))
                y = nn.relu(norm()(middle(width, (3, 3), stride, padding=1)(y)))
                y = norm()(conv(4 * width, (1, 1))(y))
                if block == 0:
                    x = norm()(conv(4 * width, (1, 1), stride)(x))
                x = nn.relu(x + y)
        return x


class Encoder(nn.Module):
    """Deformable DETR's: six layers, in which every pixel of four levels is a query."""

    dtype: Any
    implementation: Any
    levels: tuple[tuple[int, int], ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        centres = np.concatenate([pixel_centres(level).reshape(-1, 1, 2) for level in self.levels])
        reference = jnp.broadcast_to(centres.astype(np.float32), (len(x), *centres.shape))
        for _ in range(6):
            attention = jd.linen.DeformAttention(
                x.shape[-1], dtype=self.dtype, implementation=self.implementation
            )
            x = nn.LayerNorm(dtype=self.dtype)(x + attention(x, reference, x, self.levels))
            hidden = nn.relu(nn.Dense(1024, dtype=self.dtype)(x))
            x = nn.LayerNorm(dtype=self.dtype)(x + nn.Dense(x.shape[-1], dtype=self.dtype)(hidden))
        return x
