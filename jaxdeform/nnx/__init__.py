"""The ops as Flax NNX layers."""

from jaxdeform.nnx._modules import (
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
