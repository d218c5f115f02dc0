"""What a source must say about its layer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdeform._shapes.window import per_axis, window_size
from jaxdeform.convert._checkpoint import Checkpoint, Fields
from jaxdeform.convert._weights import Weights

Has = Callable[..., bool]  # whether any of the module's keys starts with one of these stems
Inferred = tuple[Any, tuple[int, ...]]


class Source:
    layer: type  # the class in `_layers` that both twins derive from
    mark = ""  # the start of a key that tells this source from others of the same layer or name
    parts: tuple[str, ...]  # the children that its module has, and "weight" if it has its own
    remedy = ""  # what to do about a checkpoint that lacks some of them

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        """The linen layer that the shapes and `fields` give, and its `_setup`'s channel counts.

        Its parameters are then read in the shapes that it needs, so a field that contradicts the
        checkpoint is an error.
        """
        raise NotImplementedError

    def arrange(self, layer: Any, weights: Weights, has: Has) -> Weights:
        """Where this source keeps either twin's parameters.

        `weights` says where a torch module with our names and our order would keep them.
        """
        return weights

    def adapt(self, layer: Any, weights: Weights) -> Weights:
        """Makes up for the fields of a layer that was built without regard to this source."""
        return weights

    def hides_mask_scale(self, layer: Any, has: Has) -> bool:
        """Whether the original may have any multiple of a sigmoid for its mask."""
        return False

    def buffers(self, layer: Any) -> dict[str, np.ndarray]:
        """Entries that a checkpoint may have, which follow from the layer's fields."""
        return {}


def padded(fields: Fields) -> Fields:
    """Pads both sides alike by default, as torch does. At stride 2, "SAME" does not."""
    size = window_size("kernel_size", fields["kernel_size"])
    dilation = per_axis("kernel_dilation", fields.get("kernel_dilation"), len(size))
    padding = tuple(d * (k - 1) // 2 for k, d in zip(size, dilation, strict=True))
    return {"padding": padding} | fields


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
