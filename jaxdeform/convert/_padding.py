"""Where Flax's "SAME" is a padding that no torch layer has."""

from typing import Any

import numpy as np

from jaxdeform._layers.base import Layer
from jaxdeform.convert._model import is_flax


def pads_unlike_torch(layer: Any) -> bool:
    is_transposed = is_flax(layer, "ConvTranspose")
    has_window = isinstance(layer, Layer) and hasattr(layer, "kernel_size")
    if not (is_transposed or has_window or is_flax(layer, "Conv")):
        return False
    if not isinstance(layer.padding, str) or layer.padding.upper() != "SAME":
        return False
    steps = layer.strides, layer.kernel_dilation
    strides, dilation = (np.array(1 if step is None else step) for step in steps)
    extent = (np.array(layer.kernel_size) - 1) * dilation + 1
    if is_transposed:
        # "SAME" puts an odd pixel at the start, and torch's `output_padding` only at the end.
        return bool(np.any((extent > strides) & ((extent - strides) % 2 == 1)))
    # At a stride, "SAME" depends on the image's size. A single tap is never padded.
    return bool(np.any((strides > 1) & (extent > 1)))
