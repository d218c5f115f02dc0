"""Helpers for training and fine-tuning deformable layers."""

from jaxdeform.training._helpers import flow_to_offset, make_deformable, scale_offset_updates

__all__ = ["flow_to_offset", "make_deformable", "scale_offset_updates"]
