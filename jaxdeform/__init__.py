"""Deformable convolution and its relatives for JAX, on Pallas GPU kernels."""

from jaxdeform._ops.deform_conv import deform_conv, deform_im2col

__all__ = ["deform_conv", "deform_im2col"]
