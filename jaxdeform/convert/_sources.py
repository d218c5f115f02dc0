"""What each PyTorch code base calls its parameters, and how it orders them.

A reader works out the fields that shapes decide, builds the layer, and then reads the parameters
in the shapes which that layer needs. So a field that contradicts the checkpoint is an error too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdeform import linen
from jaxdeform._layers.shapes import parameter_shapes
from jaxdeform._shapes.indexing import Shape, cdiv
from jaxdeform._shapes.window import per_axis, window_size
from jaxdeform.convert._checkpoint import Checkpoint, Fields

Params = dict[str, Any]
Imported = tuple[Any, Params]  # a linen layer, and its parameters

# Every other sublayer has the same name in both frameworks.
_STEMS = {
    "dw_conv": "dw_conv.0.",
    "dw_norm": "dw_conv.1.1.",
    "center_feature_scale_proj": "center_feature_scale_proj_",
}


def _mmcv(checkpoint: Checkpoint, fields: Fields, predictor: str = "conv_offset.") -> Imported:
    fields = {"mask_scale": 1.0, "border": "mmcv"} | fields
    layer, own, offset = _deform_conv(checkpoint, "", predictor, fields)
    return layer, own | {"offset": checkpoint.module(predictor, offset)}


def _dcnv2(checkpoint: Checkpoint, fields: Fields) -> Imported:
    if per_axis("kernel_dilation", fields.get("kernel_dilation"), 2) != (1, 1):
        raise ValueError(
            'kernel_dilation must be 1 for "dcnv2", whose predictor is never dilated. If yours is, '
            'rename conv_offset_mask to conv_offset and use "mmcv".'
        )
    return _mmcv(checkpoint, {"modulated": True} | fields, "conv_offset_mask.")


def _birefnet(checkpoint: Checkpoint, fields: Fields) -> Imported:
    fields = {"offset_groups": 1, "modulated": True} | fields
    layer, own, offset = _deform_conv(
        checkpoint, "regular_conv.", "offset_conv.", fields, packed=False
    )
    samples = layer.offset_groups * math.prod(layer.kernel_size)
    halves = [checkpoint.module("offset_conv.", _with_outputs(offset, 2 * samples))]
    if layer.modulated:
        halves.append(checkpoint.module("modulator_conv.", _with_outputs(offset, samples)))
    return layer, own | {"offset": jax.tree.map(lambda *a: np.concatenate(a, -1), *halves)}


def _deform_conv(
    checkpoint: Checkpoint, conv: str, predictor: str, fields: Fields, packed: bool = True
) -> tuple[linen.DeformConv, Params, dict[str, Shape]]:
    """The layer, its own parameters, and the shapes of its predictor's.

    `packed` says that `predictor` gives the mask too, after the offsets, as ours does.
    """
    key = f"{predictor}weight"
    features, group_channels, *size = checkpoint.shape(f"{conv}weight", 4)
    predictions, guide_channels, *_ = checkpoint.shape(key, 4)
    groups = fields.get("feature_group_count", guide_channels // group_channels)
    channels = groups * group_channels
    if "feature_group_count" not in fields and channels != guide_channels:
        raise checkpoint.misshapen(
            key,
            f"the convolution reads groups of {group_channels} channels. If the predictor reads a "
            "guide, pass feature_group_count",
        )

    def fits(offset_groups: int, modulated: bool) -> bool:
        return predictions == offset_groups * math.prod(size) * (2 + (modulated and packed))

    found = checkpoint.settle(
        key, fits, fields, offset_groups=_divisors(channels), modulated=(True, False)
    )
    found |= {"features": features, "kernel_size": tuple(size), "feature_group_count": groups}
    found["use_bias"] = checkpoint.has(f"{conv}bias")
    layer = linen.DeformConv(**_padded(found | fields))
    shapes = parameter_shapes(layer, channels, layer.features, guide_channels)
    offset = shapes.pop("offset")
    return layer, checkpoint.module(conv, shapes), offset


def _dcnv3(checkpoint: Checkpoint, fields: Fields) -> Imported:
    features, channels = checkpoint.shape("input_proj.weight", 2)
    found = _block_fields(checkpoint, "mask.weight", lambda samples: samples, features, fields)
    found["dw_kernel_size"] = checkpoint.shape("dw_conv.0.weight", 4)[2:]
    layer = linen.DCNv3(**_padded(found | fields))
    params = _sublayers(checkpoint, parameter_shapes(layer, channels, layer.features))
    taps = _row_major(layer)
    samples = np.arange(layer.group)[:, None] * len(taps) + taps
    params["offset"] = _take_outputs(params["offset"], _dy_dx(2 * samples))
    params["mask"] = _take_outputs(params["mask"], samples)
    return layer, params


def _dcnv4(checkpoint: Checkpoint, fields: Fields) -> Imported:
    def packed(samples: int) -> int:
        return 8 * cdiv(3 * samples, 8)

    key = "offset_mask.weight"
    channels = checkpoint.shape(key, 2)[1]
    found = _block_fields(checkpoint, key, packed, channels, fields)
    found["without_pointwise"] = not checkpoint.has("value_proj", "output_proj")
    found["output_bias"] = found["without_pointwise"] or checkpoint.has("output_proj.bias")
    if checkpoint.has("offset_mask_dw"):
        found["dw_kernel_size"] = checkpoint.shape("offset_mask_dw.weight", 4)[2:]
    layer = linen.DCNv4(**_padded(found | fields))
    shapes = parameter_shapes(layer, channels, layer.features)

    taps = _row_major(layer)
    stored = _with_outputs(shapes.pop("offset_mask"), packed(layer.group * len(taps)))
    starts = np.arange(layer.group)[:, None] * 3 * len(taps)
    order = np.append(_dy_dx(starts + 2 * taps), starts + 2 * len(taps) + taps)
    predictor = _take_outputs(checkpoint.module("offset_mask.", stored), order)
    return layer, _sublayers(checkpoint, shapes) | {"offset_mask": predictor}


def _block_fields(
    checkpoint: Checkpoint, key: str, rows: Callable[[int], int], features: int, fields: Fields
) -> Fields:
    """What DCNv3 and DCNv4 share. `key` has `rows(samples)` rows."""

    def fits(group: int, kernel_size: Sequence[int], remove_center: bool) -> bool:
        taps = math.prod(window_size("kernel_size", kernel_size)) - remove_center
        return checkpoint.shape(key, 2)[0] == rows(group * taps)

    choices: Fields = {"kernel_size": [(3, 3), (5, 5), (7, 7)], "remove_center": (False, True)}
    return checkpoint.settle(key, fits, fields, group=_divisors(features), **choices) | {
        "features": features,
        "center_feature_scale": checkpoint.has("center_feature_scale_proj"),
        "border": "mmcv",
    }


def _row_major(layer: linen.DCNv3 | linen.DCNv4) -> np.ndarray:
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


def _transformers(checkpoint: Checkpoint, fields: Fields) -> Imported:
    key = "attention_weights.weight"
    samples, channels = checkpoint.shape(key, 2)
    stored = _stored_points(checkpoint)

    def fits(num_heads: int, num_levels: int, num_points: Any) -> bool:
        points = tuple(num_points) if np.ndim(num_points) else (num_points,) * num_levels
        counted = len(points) == num_levels and num_heads * sum(points) == samples
        return counted and stored in (None, points)

    found = checkpoint.settle(
        key,
        fits,
        fields,
        num_heads=_divisors(channels),
        num_levels=range(1, samples + 1),
        num_points=[stored] if stored else _divisors(samples),
    )
    projects = checkpoint.has("value_proj", "output_proj")
    found |= {"features": channels, "use_value_proj": projects, "use_output_proj": projects}
    layer = linen.DeformAttention(**(found | fields))
    return layer, _sublayers(
        checkpoint, parameter_shapes(layer, channels, layer.features, channels)
    )


def _stored_points(checkpoint: Checkpoint) -> Shape | None:
    """RT-DETRv2 and D-FINE keep `1 / P` for each point, which tells each level's `P`."""
    key = "n_points_scale" if checkpoint.has("n_points_scale") else "num_points_scale"
    if not checkpoint.has(key):
        return None
    scales = checkpoint.array(key, checkpoint.shape(key, 1))
    points: Shape = ()
    while len(rest := scales[sum(points) :]):
        # A level's scales add up to one, up to the rounding of a 16-bit checkpoint.
        count = int(np.argmin(abs(rest.cumsum() - 1))) + 1
        if not np.allclose(rest[:count], 1 / count, rtol=1e-2):
            raise checkpoint.misshapen(key, "it does not hold 1 / P for each of a level's P points")
        points += (count,)
    return points


def _sublayers(checkpoint: Checkpoint, shapes: dict[str, dict[str, Shape]]) -> Params:
    return {name: checkpoint.module(_STEMS.get(name, f"{name}."), shapes[name]) for name in shapes}


def _padded(fields: Fields) -> Fields:
    """Pads both sides alike by default, as torch does. At stride 2, "SAME" does not."""
    size = per_axis("kernel_size", window_size("kernel_size", fields["kernel_size"]), 2)
    dilation = per_axis("kernel_dilation", fields.get("kernel_dilation"), 2)
    padding = tuple(d * (k - 1) // 2 for k, d in zip(size, dilation, strict=True))
    return {"padding": padding} | fields


def _with_outputs(shapes: dict[str, Shape], outputs: int) -> dict[str, Shape]:
    return {name: (*shape[:-1], outputs) for name, shape in shapes.items()}


def _take_outputs(params: Params, order: np.ndarray) -> Params:
    return {name: array[..., order.ravel()] for name, array in params.items()}


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


READERS: dict[str, Callable[[Checkpoint, Fields], Imported]] = {
    "mmcv": _mmcv,
    "dcnv2": _dcnv2,
    "birefnet": _birefnet,
    "dcnv3": _dcnv3,
    "dcnv4": _dcnv4,
    "transformers": _transformers,
}
