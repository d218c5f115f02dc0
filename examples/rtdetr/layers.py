"""Small layers that the backbone, the encoder and the decoder share."""

import itertools

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

EPSILON = 1e-5


class FrozenNorm(nnx.Module):
    """A batch norm that training leaves as it is."""

    def __init__(self, width: int) -> None:
        self.weight, self.running_var = (nnx.Variable(jnp.ones(width)) for _ in range(2))
        self.bias, self.running_mean = (nnx.Variable(jnp.zeros(width)) for _ in range(2))

    def __call__(self, x: Array) -> Array:
        scale = self.weight[...] * lax.rsqrt(self.running_var[...] + EPSILON)
        return ((x - self.running_mean[...]) * scale + self.bias[...]).astype(x.dtype)


class ConvNorm(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int = 1,
        stride: int = 1,
        *,
        frozen: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = FrozenNorm(outputs) if frozen else batch_norm(outputs, rngs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class MLP(nnx.Module):
    def __init__(self, *widths: int, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))

    def __call__(self, x: Array) -> Array:
        *hidden, last = self.layers
        for layer in hidden:
            x = nnx.relu(layer(x))
        return last(x)


def batch_norm(width: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(width, momentum=0.9, epsilon=EPSILON, use_fast_variance=False, rngs=rngs)


def layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=EPSILON, use_fast_variance=False, rngs=rngs)
