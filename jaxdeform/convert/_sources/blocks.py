"""InternImage's blocks, whose taps run down the columns, and whose pairs are (dx, dy)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdeform import linen
from jaxdeform._layers import dcn
from jaxdeform._shapes.indexing import cdiv
from jaxdeform._shapes.window import per_axis, window_size
from jaxdeform.convert._checkpoint import Checkpoint, Fields
from jaxdeform.convert._sources.base import Has, Inferred, Source, divisors, padded
from jaxdeform.convert._weights import Weight, Weights, changed, moved

# Every other sublayer has the same name in both frameworks.
_STEMS = {
    "dw_conv.": "dw_conv.0.",
    "dw_norm.": "dw_conv.1.1.",
    "center_feature_scale_proj.": "center_feature_scale_proj_",
}


class DCNv3(Source):
    layer = dcn.DCNv3
    parts = "input_proj", "dw_conv", "offset", "mask", "output_proj"

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        features, channels = checkpoint.shape("input_proj.weight", 2)
        found = _block_fields(checkpoint, "mask.weight", lambda samples: samples, features, fields)
        found["dw_kernel_size"] = checkpoint.shape("dw_conv.0.weight", 4)[2:]
        layer = linen.DCNv3(**padded(found | fields))
        return layer, (channels, layer.features)

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        taps = _row_major(layer)
        samples = np.arange(layer.group)[:, None] * len(taps) + taps
        weights = changed(weights, "offset", Weight.from_rows, _dy_dx(2 * samples))
        return moved(changed(weights, "mask", Weight.from_rows, samples), _STEMS)


class DCNv4(Source):
    layer = dcn.DCNv4
    parts = "value_proj", "offset_mask", "output_proj"
    remedy = "For one without projections, set without_pointwise=True."

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        key = "offset_mask.weight"
        channels = checkpoint.shape(key, 2)[1]
        found = _block_fields(checkpoint, key, _packed, channels, fields)
        found["without_pointwise"] = not checkpoint.has("value_proj", "output_proj")
        found["output_bias"] = found["without_pointwise"] or checkpoint.has("output_proj.bias")
        if checkpoint.has("offset_mask_dw"):
            found["dw_kernel_size"] = checkpoint.shape("offset_mask_dw.weight", 4)[2:]
        layer = linen.DCNv4(**padded(found | fields))
        return layer, (channels, layer.features)

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        taps = _row_major(layer)
        starts = np.arange(layer.group)[:, None] * 3 * len(taps)
        rows = np.append(_dy_dx(starts + 2 * taps), starts + 2 * len(taps) + taps)
        stored = _packed(layer.group * len(taps))
        weights = changed(weights, "offset_mask", Weight.from_rows, rows, stored)
        return moved(weights, _STEMS)


def _packed(samples: int) -> int:
    """The rows of DCNv4's one predictor."""
    return 8 * cdiv(3 * samples, 8)


def _block_fields(
    checkpoint: Checkpoint, key: str, rows: Callable[[int], int], features: int, fields: Fields
) -> Fields:
    """What DCNv3 and DCNv4 share. `key` has `rows(samples)` rows."""

    def fits(group: int, kernel_size: Sequence[int], remove_center: bool) -> bool:
        taps = math.prod(window_size("kernel_size", kernel_size)) - remove_center
        return checkpoint.shape(key, 2)[0] == rows(group * taps)

    choices: Fields = {"kernel_size": [(3, 3), (5, 5), (7, 7)], "remove_center": (False, True)}
    return checkpoint.settle(key, fits, fields, group=divisors(features), **choices) | {
        "features": features,
        "center_feature_scale": checkpoint.has("center_feature_scale_proj"),
        "border": "mmcv",
    }


def _row_major(layer: Any) -> np.ndarray:
    """For each of our taps, its number among the original's, which run down the columns."""
    height, width = per_axis("kernel_size", layer.kernel_size, 2)
    taps = np.arange(height * width).reshape(width, height).T.ravel()
    if layer.remove_center:
        centre = len(taps) // 2
        taps = np.delete(taps - (taps > centre), centre)
    return taps


def _dy_dx(pairs: np.ndarray) -> np.ndarray:
    """The rows of dy and dx, from where each of the original's (dx, dy) pairs starts."""
    return np.stack([pairs + 1, pairs], axis=-1)
