"""The ops as Flax linen layers."""

from jaxdeform.linen._modules import (
    BlockExpand,
    DCNv3,
    DCNv4,
    DeformAttention,
    DeformConv,
    DeformRoIPool,
    DepthwiseConv,
    Normalize,
    UpsampleNearest,
)

__all__ = [
    "BlockExpand",
    "DCNv3",
    "DCNv4",
    "DeformAttention",
    "DeformConv",
    "DeformRoIPool",
    "DepthwiseConv",
    "Normalize",
    "UpsampleNearest",
]
