"""The tile sizes of `block_expand`'s and `block_shrink`'s kernels, the same on every card."""

import dataclasses
import math

from jax import Array
from jax.export import is_symbolic_dim
from jax.typing import DTypeLike

from jaxdeform._mosaic.memory import vector_width
from jaxdeform._ops.block_expand.kernels import Expand, Shrink
from jaxdeform._runtime.op import Implementation
from jaxdeform._shapes.window import Window

# A thread takes this many windows, or pixels, so that their loads overlap and share arithmetic.
_ITEMS = 8


@dataclasses.dataclass(frozen=True)
class Config:
    """Each kernel is one op's forward pass, and the other's backward pass."""

    expand: Expand
    shrink: Shrink


def default(window: Window) -> Implementation:
    """Windows that do not overlap are a transposition, which XLA fuses with its neighbours."""
    return None if window.overlaps else "xla"


def takes_gather(window: Window, by_channel: bool, x: Array) -> bool:
    """On a GPU, XLA transposes at half speed if the new last axis is short, as a few taps are.

    With enough channels, a gather's reads are whole sectors, and it fuses with its neighbours too.
    """
    if any(map(is_symbolic_dim, x.shape)) or window.overlaps or not by_channel:
        return False
    padded = math.prod(n + sum(pads) for n, pads in zip(window.image, window.padding, strict=True))
    modest = padded <= 2 * math.prod(window.image) and padded * x.shape[-1] < 2**31
    return 1 < window.taps <= 16 and x.shape[-1] >= 32 and modest


def select(window: Window, by_channel: bool, channels: int, dtype: DTypeLike) -> Config:
    # In a row that is ordered by channel, a pixel's channels are not side by side.
    width = 1 if by_channel and window.taps > 1 else vector_width(dtype, channels)
    # Single numbers are stored several at once. But a warp that then spans many rows of a large
    # window loads slowly.
    most = 8 if window.taps <= 64 else 2
    loads_a_store = vector_width(dtype, channels * window.taps, most) if width == 1 else 1
    # Where windows overlap down the strip, each pixel has enough loads of its own, and so has one
    # that loads whole vectors.
    overlap = window.covers(0) > 1 and window.output[0] > 1
    strip = 2 if width > 1 else _ITEMS // 2 if overlap else _ITEMS
    return Config(
        Expand(width, loads_a_store, windows=_ITEMS),
        Shrink(
            width,
            strip=min(window.image[0], strip),
            windows_in_flight=min(window.covers(window.rank - 1), 4),  # up to a row of them
            warpgroups=2,  # neighbouring strips load the same rows, which one L1 cache then keeps
        ),
    )
