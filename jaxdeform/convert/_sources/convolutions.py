"""The sources of a `DeformConv`, which differ in the predictor's place and the mask's scale."""

import math
from typing import Any

import numpy as np

from jaxdeform import linen
from jaxdeform._layers.deform_conv import DeformConv
from jaxdeform._shapes.window import per_axis
from jaxdeform.convert._checkpoint import Checkpoint, Fields
from jaxdeform.convert._sources.base import Has, Inferred, Source, divisors, padded
from jaxdeform.convert._weights import SIBLING, Weight, Weights, changed, moved

_AXES = 3, 4, 5  # of a weight in one to three dimensions


class Packed(Source):
    """mmcv's form: one convolution, under `mark`, predicts the offsets and then the mask."""

    layer = DeformConv

    def __init__(self, predictor: str) -> None:
        self.mark, self.parts = predictor, ("weight", predictor.removesuffix("."))

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        return _infer(checkpoint, "", self.mark, {"mask_scale": 1.0, "border": "mmcv"} | fields)

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        return moved(weights, {"offset.": self.mark})

    def adapt(self, layer: Any, weights: Weights) -> Weights:
        return with_mask_scale(1.0, layer, weights)


class CenterNet(Packed):
    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        return super().infer(checkpoint, {"modulated": True} | fields)

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        if max(per_axis("kernel_dilation", layer.kernel_dilation, len(layer.kernel_size))) > 1:
            raise ValueError(
                'kernel_dilation must be 1 for "dcnv2", whose predictor is never dilated. If yours '
                'is, rename conv_offset_mask to conv_offset and use "mmcv".'
            )
        return super().arrange(layer, weights, has)


class Detectron2(Packed):
    """`conv2` has its predictor beside it, in `conv2_offset`, and its norm inside it."""

    def __init__(self) -> None:
        super().__init__(f"{SIBLING}_offset.")

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        checkpoint.leave("norm.")
        return super().infer(checkpoint, fields)


class BiRefNet(Source):
    layer, mark = DeformConv, "regular_conv."
    parts = "regular_conv", "offset_conv", "modulator_conv"

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        fields = {"offset_groups": 1, "modulated": True} | fields
        return _infer(checkpoint, self.mark, "offset_conv.", fields, packed=False)

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        weights = _from_two(layer, weights, "offset_conv", "modulator_conv")
        return moved(weights, {"weight": f"{self.mark}weight", "bias": f"{self.mark}bias"})

    def adapt(self, layer: Any, weights: Weights) -> Weights:
        return with_mask_scale(2.0, layer, weights)


class Torchvision(Source):
    """`DeformConv2d` holds no predictor. `rename` can put one at `offset`, and one at `mask`."""

    layer, mark = DeformConv, "offset."
    parts = "weight", "offset"
    remedy = (
        'If the predictor has a name of its own, rename that to the layer\'s "offset". For a layer '
        'without a predictor, pass source="torchvision".'
    )

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        if not checkpoint.has(self.mark):
            return _infer(checkpoint, "", None, {"modulated": False} | fields)
        if checkpoint.has("mask."):
            fields = {"modulated": True} | fields
        fields = {"mask_scale": 1.0} | fields
        return _infer(checkpoint, "", self.mark, fields, packed=not checkpoint.has("mask."))

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        if has("mask."):
            return _from_two(layer, weights, "offset", "mask")
        if has(self.mark):
            return weights
        # A predictor of zeros moves nothing, and gives a mask of half its scale.
        return changed(with_mask_scale(2.0, layer, weights), "offset", _zeros)

    def hides_mask_scale(self, layer: Any, has: Has) -> bool:
        return bool(layer.modulated) and has(self.mark)


def _infer(
    checkpoint: Checkpoint, conv: str, predictor: str | None, fields: Fields, packed: bool = True
) -> Inferred:
    """`packed` says that `predictor` gives the mask too, after the offsets, as ours does."""
    features, group_channels, *size = checkpoint.shape(f"{conv}weight", *_AXES)
    found = {"features": features, "kernel_size": tuple(size)}
    found["use_bias"] = checkpoint.has(f"{conv}bias")
    if predictor is None:
        channels = fields.get("feature_group_count", 1) * group_channels
        return linen.DeformConv(**padded(found | fields)), (channels, features, channels)

    key = f"{predictor}weight"
    predictions, guide_channels, *window = checkpoint.shape(key, *_AXES)
    if len(window) != len(size):
        raise checkpoint.misshapen(key, checkpoint.described(f"{conv}weight"))
    groups = fields.get("feature_group_count", guide_channels // group_channels)
    channels = groups * group_channels
    if "feature_group_count" not in fields and channels != guide_channels:
        raise checkpoint.misshapen(
            key,
            f"the convolution reads groups of {group_channels} channels. If the predictor reads a "
            "guide, pass feature_group_count",
        )

    def fits(offset_groups: int, modulated: bool) -> bool:
        return predictions == offset_groups * math.prod(size) * (len(size) + (modulated and packed))

    choices: Fields = {"offset_groups": divisors(channels), "modulated": (True, False)}
    found |= checkpoint.settle(key, fits, fields, **choices) | {"feature_group_count": groups}
    layer = linen.DeformConv(**padded(found | fields))
    return layer, (channels, layer.features, guide_channels)


def with_mask_scale(scale: float, layer: Any, weights: Weights) -> Weights:
    """The kernel makes up for a layer whose `mask_scale` is not the source's `scale`."""
    factor = scale / layer.mask_scale if layer.modulated else 1
    return changed(weights, "kernel", Weight.then, lambda kernel: kernel * factor)


def _from_two(layer: Any, weights: Weights, offset: str, mask: str) -> Weights:
    """Our one predictor, from a convolution for the offsets and another for the mask."""
    samples = layer.offset_groups * math.prod(layer.kernel_size)
    rows = {offset: len(layer.kernel_size) * samples} | ({mask: samples} if layer.modulated else {})
    return changed(weights, "offset", Weight.from_parts, rows)


def _zeros(weight: Weight) -> Weight:
    return Weight({}, lambda: weight.convert(*map(np.zeros, weight.entries.values())))
