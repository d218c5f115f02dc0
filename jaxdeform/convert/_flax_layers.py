"""Where torch keeps the parameters of Flax's own NNX layers."""

import math
from typing import Any

import numpy as np

from jaxdeform import nnx as ours
from jaxdeform._shapes.indexing import Shape
from jaxdeform.convert._weights import Weight, Weights, changed, moved, standard
from jaxdeform.nnx._flax import nnx

_STANDARD = (
    *(nnx.Conv, nnx.ConvTranspose, nnx.Linear, nnx.Embed),
    *(nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm),
    *(getattr(ours, name) for name in ours.__all__),
)


def parameter(owner: Any, name: str, shape: Shape) -> Weight:
    """A variable of `owner`. In any other module than these, it keeps its name and its layout."""
    if isinstance(owner, nnx.ConvTranspose) and name == "kernel" and not owner.transpose_kernel:
        # torch's is the gradient of a convolution, which Flax's is only with `transpose_kernel`.
        *window, inputs, outputs = shape
        gradient, axes = standard(name, (*window, outputs, inputs)), tuple(range(len(window)))
        return gradient.then(lambda kernel: np.flip(kernel, axes).swapaxes(-1, -2))
    if isinstance(owner, nnx.LinearGeneral) and name in ("kernel", "bias") and not owner.batch_axis:
        outputs = math.prod(owner.out_features)
        flat = (math.prod(owner.in_features), outputs) if name == "kernel" else (outputs,)
        return standard(name, flat).then(lambda array: array.reshape(shape))
    if isinstance(owner, nnx.PReLU) and name == "negative_slope":
        return Weight({"weight": (math.prod(shape),)}, lambda array: array.reshape(shape))
    return standard(name, shape) if isinstance(owner, _STANDARD) else Weight({name: shape})


def packed_attention(layer: Any, weights: Weights) -> Weights:
    """`torch.nn.MultiheadAttention` stacks its first three projections in one entry."""
    names, width = ("query", "key", "value"), layer.qkv_features
    for name, rows in zip(names, np.arange(3 * width).reshape(3, width), strict=True):
        weights = changed(weights, name, Weight.from_rows, rows, 3 * width)
    return moved(weights, {f"{name}.": "in_proj_" for name in names} | {"out.": "out_proj."})
