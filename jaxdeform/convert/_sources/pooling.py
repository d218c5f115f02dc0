"""mmcv's deformable RoI pooling, which flattens bins as (C, h, w), and has all dx before all dy."""

import math
from typing import Any

import numpy as np

from jaxdeform import linen
from jaxdeform._layers.deform_roi_pool import DeformRoIPool
from jaxdeform._shapes.window import per_axis
from jaxdeform.convert._checkpoint import Checkpoint, Fields
from jaxdeform.convert._sources.base import Has, Inferred, Source
from jaxdeform.convert._weights import Weight, Weights, moved

# Each stack is a `Sequential` there, in which the ReLUs take the odd numbers.
_STEMS = {
    f"{stack}.fc{i + 1}.": f"{stack}.{2 * i}."
    for stack, linears in (("offset_fc", 3), ("mask_fc", 2))
    for i in range(linears)
}


class Pooling(Source):
    layer, mark = DeformRoIPool, "offset_fc."
    parts = ("offset_fc",)

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        first, last = "offset_fc.0.weight", "offset_fc.4.weight"
        (hidden, inputs), rows = checkpoint.shape(first, 2), checkpoint.shape(last, 2)[0]
        side = max(math.isqrt(rows // 2), 1)
        size = per_axis("output_size", fields.get("output_size", side), 2)
        bins = math.prod(size)
        if rows != 2 * bins:
            advice = "" if "output_size" in fields else ". If it is not square, pass output_size"
            raise checkpoint.misshapen(last, f"an output of {size} needs {2 * bins} rows{advice}")
        if inputs % bins:
            raise checkpoint.misshapen(first, f"it must read every channel of {bins} bins")
        found: Fields = {"output_size": size, "hidden_features": hidden}
        found["modulated"] = checkpoint.has("mask_fc.")
        return linen.DeformRoIPool(**(found | fields)), (inputs // bins,)

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        bins = layer._bins()
        dx, dy = np.arange(2 * bins).reshape(2, bins)

        def channels_last(kernel: np.ndarray) -> np.ndarray:
            return kernel.reshape(-1, bins, kernel.shape[-1]).swapaxes(0, 1).reshape(kernel.shape)

        def reordered(weight: Weight) -> Weight:
            if weight.entries.keys() & {"offset_fc.0.weight", "mask_fc.0.weight"}:
                return weight.then(channels_last)
            if weight.entries.keys() & {"offset_fc.4.weight", "offset_fc.4.bias"}:
                return weight.from_rows(np.stack([dy, dx], axis=-1))
            return weight

        return {path: reordered(weight) for path, weight in moved(weights, _STEMS).items()}
