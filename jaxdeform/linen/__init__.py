"""The ops as Flax linen layers."""

from jaxdeform.linen._deform_conv import DeformConv

__all__ = ["DeformConv"]
