"""PyTorch checkpoints and signatures. Nothing here imports torch."""

from jaxdeform.convert._from_torch import from_torch
from jaxdeform.convert._load import load, load_linen
from jaxdeform.convert._to_nnx import to_nnx
from jaxdeform.convert._torchvision import deform_conv2d, roi_align

__all__ = ["deform_conv2d", "from_torch", "load", "load_linen", "roi_align", "to_nnx"]
