"""Helpers for training and fine-tuning deformable layers."""

from jaxdeform.training._helpers import flow_to_offset, scale_offset_updates
from jaxdeform.training._make_deformable import make_deformable

__all__ = ["flow_to_offset", "make_deformable", "scale_offset_updates"]
