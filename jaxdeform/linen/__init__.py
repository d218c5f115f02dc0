"""The ops as Flax linen layers."""

from jaxdeform.linen._deform_conv import DeformConv
from jaxdeform.linen._depthwise_conv import DepthwiseConv
from jaxdeform.linen._normalize import Normalize
from jaxdeform.linen._rearrange import BlockExpand, UpsampleNearest

__all__ = ["BlockExpand", "DeformConv", "DepthwiseConv", "Normalize", "UpsampleNearest"]
