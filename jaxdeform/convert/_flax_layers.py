"""Where torch keeps the parameters of Flax's own layers, in linen and in NNX."""

import math
from typing import Any

import numpy as np

from jaxdeform._layers.base import Layer
from jaxdeform._shapes.indexing import Shape
from jaxdeform.convert._model import is_flax
from jaxdeform.convert._weights import Weight, Weights, moved, standard

ATTENTION = "MultiHeadAttention", "MultiHeadDotProductAttention"
_GENERAL = "LinearGeneral", "DenseGeneral"
_STANDARD = (
    *("Conv", "ConvTranspose", "Linear", "Dense", "Embed"),
    *("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"),
)


def is_known(layer: Any) -> bool:
    """Whether its class bears on how its weights are loaded."""
    others = *ATTENTION, *_GENERAL, "PReLU", "WeightNorm"
    return isinstance(layer, Layer) or is_flax(layer, *_STANDARD, *others)


def parameter(owner: Any, name: str, shape: Shape) -> Weight:
    """A variable of `owner`. In any other module than these, it keeps its name and its layout."""
    if is_flax(owner, "ConvTranspose") and name == "kernel" and not owner.transpose_kernel:
        # torch's is the gradient of a convolution, which Flax's is only with `transpose_kernel`.
        *window, inputs, outputs = shape
        gradient, axes = standard(name, (*window, outputs, inputs)), tuple(range(len(window)))
        return gradient.then(lambda kernel: np.flip(kernel, axes).swapaxes(-1, -2))
    if name in ("kernel", "bias") and (rows := _general_outputs(owner)):
        flat = (math.prod(shape) // rows, rows) if name == "kernel" else (rows,)
        return standard(name, flat).then(lambda array: array.reshape(shape))
    if is_flax(owner, "PReLU") and name == "negative_slope":
        return Weight({"weight": (math.prod(shape),)}, lambda array: array.reshape(shape))
    is_standard = isinstance(owner, Layer) or is_flax(owner, *_STANDARD)
    return standard(name, shape) if is_standard else Weight({name: shape})


def packed_attention(weights: Weights, kernels_too: bool) -> Weights:
    """`torch.nn.MultiheadAttention` stacks its first three projections' biases in one entry.

    It stacks their kernels too, unless the keys or the values have a width of their own.
    """
    names, weights = ("query", "key", "value"), dict(weights)
    shapes = {key: shape for weight in weights.values() for key, shape in weight.entries.items()}
    width = shapes["query.weight"][0]
    rows = dict(zip(names, np.arange(3 * width).reshape(3, width), strict=True))
    for path, weight in weights.items():
        if path[0] in names and (kernels_too or path[-1] == "bias"):
            weights[path] = weight.from_rows(rows[path[0]], 3 * width)
    apart = {} if kernels_too else {f"{name}.weight": f"{name[0]}_proj_weight" for name in names}
    return moved(
        weights, apart | {f"{name}.": "in_proj_" for name in names} | {"out.": "out_proj."}
    )


def _general_outputs(layer: Any) -> int | None:
    """The outputs of a linear layer that has several axes of them, and no batch of kernels."""
    if is_flax(layer, "LinearGeneral") and not layer.batch_axis:
        return math.prod(layer.out_features)
    if is_flax(layer, "DenseGeneral") and layer.batch_dims == ():
        return int(np.prod(layer.features))
    return None
