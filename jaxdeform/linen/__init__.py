"""The ops as Flax linen layers."""

from jaxdeform.linen._dcn import DCNv3, DCNv4
from jaxdeform.linen._deform_attention import DeformAttention
from jaxdeform.linen._deform_conv import DeformConv
from jaxdeform.linen._depthwise_conv import DepthwiseConv
from jaxdeform.linen._normalize import Normalize
from jaxdeform.linen._rearrange import BlockExpand, UpsampleNearest

__all__ = [
    "BlockExpand",
    "DCNv3",
    "DCNv4",
    "DeformAttention",
    "DeformConv",
    "DepthwiseConv",
    "Normalize",
    "UpsampleNearest",
]
