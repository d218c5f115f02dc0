"""16-bit depthwise convolution with large windows, as products of banded matrices."""
