"""The tile sizes of `block_expand`'s and `block_shrink`'s kernels, the same on every card."""

import dataclasses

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
    overlap = any(window.covers(axis) > 1 and n != 1 for axis, n in enumerate(window.output))
    return None if overlap else "xla"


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
