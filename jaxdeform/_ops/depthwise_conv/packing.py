"""Sequences that are packed into one row, and that a causal window must keep apart.

    first_taps  (..., length, 1), int32: at each output, the first tap that reads its own sequence

Both implementations take that array, and leave out the products of the earlier taps. They never
multiply by zero in place of that, so an infinity or NaN stays in its own sequence.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic import registers
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.depthwise_conv.sliding import Progression
from jaxdeform._ops.depthwise_conv.view import View
from jaxdeform._runtime.op import widen
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import Window

_MOST_UNROLLED = 32  # taps. A loop takes more, so that the time to compile stays short.


def first_taps(window: Window, segment_ids: Array) -> Array:
    """From each position's distance to the start of its run of equal ids."""
    (taps,), (dilation,), (extent,) = window.size, window.dilation, window.extent

    def earlier(array: Array, steps: int, before_the_row: int) -> Array:
        pads = [*[(0, 0, 0)] * (array.ndim - 1), (steps, -steps, 0)]
        return lax.pad(array, jnp.asarray(before_the_row, array.dtype), pads)

    # Only distances within the window matter, so a few doublings do the work of a scan.
    distance = jnp.where(segment_ids == earlier(segment_ids, 1, 0), jnp.int32(extent), 0)
    for bit in range((extent - 1).bit_length()):
        distance = jnp.minimum(distance, earlier(distance, 1 << bit, extent) + (1 << bit))
    return jnp.maximum(taps - 1 - distance // dilation, 0)[..., None]


def starts(window: Window, first_taps: Array, firsts: Array, count: int) -> Array:
    """For each row and each of `firsts`, a word with bit `k` set if a sequence starts `k` later.

    The window has no dilation, and `count`, of the bits, is under 32.
    """
    bits = lax.broadcasted_iota(jnp.int32, (1, len(firsts), count), 2)
    places = jnp.clip(firsts[:, None] + bits[0], 0, first_taps.shape[1] - 1)
    is_start = first_taps[:, places, 0] == window.taps - 1
    return jnp.sum(jnp.where(is_start, 1 << bits, 0), -1)


def depthwise_conv(window: Window, x: Array, kernel: Array, first_taps: Array) -> Array:
    """`reference.depthwise_conv`, for one packed row."""
    window, (kept,) = window.cropped()
    x = jnp.repeat(widen(x), kernel.shape[-1] // x.shape[-1], axis=-1)
    padded = jnp.pad(x, [window.padding[0], (0, 0)])
    weights, first_taps = widen(kernel)[kept], first_taps - (kept.start or 0)

    def add_tap(sums: Array, tap: Any) -> tuple[Array, None]:
        sources = lax.dynamic_slice_in_dim(padded, tap * window.dilation[0], x.shape[0])
        return sums + jnp.where(tap >= first_taps, sources, 0) * weights[tap], None

    sums = jnp.zeros_like(x)
    if window.taps > _MOST_UNROLLED:
        return lax.scan(jax.checkpoint(add_tap), sums, lax.iota(jnp.int32, window.taps))[0]
    for tap in range(window.taps):
        sums, _ = add_tap(sums, tap)
    return sums


class Packing:
    """Inside a kernel, which of a thread's taps count at which of its outputs."""

    def __init__(
        self,
        first_taps: Ref | None,
        image: Array,
        outputs: Sequence[Progression],
        taps: Sequence[Progression],
    ) -> None:
        """`first_taps` is None if the rows are not packed."""
        self._taps, self._first_tap = taps[0], None
        if first_taps is not None:
            view = View(first_taps, 1, image, outputs, registers.zeros(dtype=jnp.int32))
            self._first_tap = functools.cache(lambda at: registers.unpack(view.read(at))[0])

    def counts(self, output: Shape, tap: Shape) -> Any:
        if self._first_tap is None:
            return True
        return self._first_tap(output) <= self._taps.first + tap[0] * self._taps.step
