"""Variations on the usual cases, which show whether time or memory falls off a cliff.

A case is named "case: variation", and the first variation is the usual one.
"""

import dataclasses
from typing import Any, get_args

from benchmarks import deform_conv, depthwise_conv, memory_bound, sampling
from benchmarks.offsets import Spread

_USUAL: dict[str, Any] = {
    **deform_conv.CASES,
    **depthwise_conv.CASES,
    **sampling.AGGREGATE,
    **sampling.ATTENTION,
    **sampling.WARPS,
    **memory_bound.NORMALIZE,
    **memory_bound.UPSAMPLE,
    **memory_bound.BLOCKS,
}


def _times(case: Any, factor: int) -> Any:
    if isinstance(case, sampling.Attention):
        return dataclasses.replace(case, images=factor * case.images)
    return dataclasses.replace(case, x=(factor * case.x[0], *case.x[1:]))


OFFSETS = {
    f"{name}: {spread}": dataclasses.replace(_USUAL[name], spread=spread)
    for name in ("rcnn-c4", "basicvsr", "dcnv4-s1", "detr-encoder", "dino-decoder", "image-warp")
    for spread in get_args(Spread)
}
BATCHES = {
    f"{name}: {factor}x": _times(_USUAL[name], factor)
    for name in (
        *("rcnn-c4", "dcnv4-s3", "dino-decoder", "flow-warp"),
        *("convnext-s3", "ssd-conv4", "yolo", "unfold-3"),
    )
    for factor in (1, 10)
}
TABLES = {"offsets": OFFSETS, "batches": BATCHES}
