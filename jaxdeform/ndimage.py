"""Spline interpolation, with the values, defaults and modes of `scipy.ndimage`."""

from jaxdeform._ops.ndimage.api import map_coordinates, spline_filter

__all__ = ["map_coordinates", "spline_filter"]
