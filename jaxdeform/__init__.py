"""Deformable convolution and its relatives for JAX, on Pallas GPU kernels."""

import importlib as _importlib
import types as _types

from jaxdeform._ops.assign.api import assign
from jaxdeform._ops.block_expand.api import block_expand, block_sequence, block_shrink
from jaxdeform._ops.box_iou.api import box_iou
from jaxdeform._ops.deform_aggregate.api import deform_aggregate
from jaxdeform._ops.deform_attention.api import deform_attention
from jaxdeform._ops.deform_conv.api import deform_conv
from jaxdeform._ops.deform_im2col.api import deform_im2col
from jaxdeform._ops.depthwise_conv.api import depthwise_conv
from jaxdeform._ops.grid_sample.affine import affine_grid
from jaxdeform._ops.grid_sample.api import grid_sample, splat, warp
from jaxdeform._ops.nms.api import nms
from jaxdeform._ops.normalize.api import normalize
from jaxdeform._ops.resize.api import resize
from jaxdeform._ops.roi_align.api import roi_align
from jaxdeform._ops.upsample_nearest.api import upsample_nearest

__version__ = "0.3.0"
__all__ = [
    "affine_grid",
    "assign",
    "block_expand",
    "block_sequence",
    "block_shrink",
    "box_iou",
    "deform_aggregate",
    "deform_attention",
    "deform_conv",
    "deform_im2col",
    "depthwise_conv",
    "grid_sample",
    "nms",
    "normalize",
    "resize",
    "roi_align",
    "splat",
    "upsample_nearest",
    "warp",
]


def __getattr__(name: str) -> _types.ModuleType:
    """Imports a subpackage, and with most of them Flax, only when it is first used."""
    if name in ("convert", "linen", "ndimage", "nnx", "points", "training"):
        return _importlib.import_module(f"jaxdeform.{name}")
    raise AttributeError(f"module 'jaxdeform' has no attribute {name!r}")
