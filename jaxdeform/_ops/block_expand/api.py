"""Windows as rows: PaddlePaddle's BlockExpand, its sequence form, and its transpose."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform._kernels import blocks as kernels
from jaxdeform._runtime import launch as _launch
from jaxdeform._runtime.op import Implementation, Op, widen
from jaxdeform._shapes import checks
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import Padding, Steps, Window, window_size

Order = Literal["channel", "tap"]

# XLA runs a stack of slices faster than a gather, but takes long to compile many, and can
# fail to compile a strided one that feeds a matrix product on a GPU.
_MOST_SLICES = 32


def block_expand(
    x: ArrayLike,
    block: Sequence[int],
    *,
    strides: Steps = 1,
    padding: Padding = 0,
    kernel_dilation: Steps = 1,
    ceil_mode: bool = True,
    order: Order = "channel",
    implementation: Implementation = None,
) -> Array:
    """Copies each window of `x` into a row. What hangs over the edge reads zeros.

    Args:
      x: `(..., *image, C)`, of any dtype.
      block: the window's size along each of 1, 2 or 3 spatial axes, `K` taps in all.
      strides: an int, or one for each axis.
      padding: "SAME", "VALID", "CAUSAL" in 1-D, an int, or an int or (low, high) for each axis.
      kernel_dilation: an int, or one for each axis.
      ceil_mode: whether a last window may hang over the edge, as in Paddle. False is torch's rule.
      order: a row is ordered (c, ky, kx) for "channel", and (ky, kx, c) for "tap".
      implementation: "pallas", "xla", or None for the kernels where windows overlap, and
        otherwise XLA, which fuses the op with its neighbours.

    Returns:
      `(..., *out, C * K)`.

    Example:
      >>> jd.block_expand(jnp.arange(1, 6)[:, None], (2,), strides=2).tolist()
      [[1, 2], [3, 4], [5, 0]]
    """
    x, block = jnp.asarray(x), window_size("block", block)
    batch, image, _ = checks.image(x, len(block))
    window = Window.of(image, block, strides, padding, kernel_dilation, ceil_mode)
    return _call(BlockExpand, window, order, implementation, batch, x)


def block_sequence(
    x: ArrayLike,
    block: Sequence[int],
    *,
    strides: Steps = 1,
    padding: Padding = 0,
    kernel_dilation: Steps = 1,
    ceil_mode: bool = True,
    order: Order = "channel",
    implementation: Implementation = None,
) -> tuple[Array, Array, Array]:
    """`block_expand` in Paddle's own form: `N` images of `L` windows each, as one sequence.

    Returns:
      The rows, `(N * L, C * K)`; where each image starts, `[0, L, ..., N * L]`; and each image's
      number of windows along each axis, `(N, rank)`. The last two are int32.

    Example:
      >>> rows, starts, dims = jd.block_sequence(jnp.ones((2, 4, 6, 3)), (2, 2), strides=2)
      >>> rows.shape, starts.tolist(), dims.tolist()
      ((12, 12), [0, 6, 12], [[2, 3], [2, 3]])
    """
    blocks = block_expand(
        x,
        block,
        strides=strides,
        padding=padding,
        kernel_dilation=kernel_dilation,
        ceil_mode=ceil_mode,
        order=order,
        implementation=implementation,
    )
    batch, out, _ = checks.image(blocks, len(block))
    images = math.prod(batch)
    starts = jnp.arange(images + 1, dtype=jnp.int32) * math.prod(out)
    dims = jnp.broadcast_to(jnp.array(out, jnp.int32), (images, len(out)))
    return lax.collapse(blocks, 0, -1), starts, dims


def block_shrink(
    blocks: ArrayLike,
    size: Sequence[int],
    block: Sequence[int],
    *,
    strides: Steps = 1,
    padding: Padding = 0,
    kernel_dilation: Steps = 1,
    ceil_mode: bool = True,
    order: Order = "channel",
    implementation: Implementation = None,
) -> Array:
    """Sums rows back into an image: the transpose of `block_expand`, and torch's `fold`.

    Args:
      blocks: `(..., *out, C * K)`, as `block_expand` gives for an image of this `size`.
      size: the spatial size of the result.
      block: the window. It and the other options are as in `block_expand`.

    Returns:
      `(..., *size, C)`.

    Example:
      >>> jd.block_shrink(jnp.ones((3, 2)), (4,), (2,)).ravel().tolist()
      [1.0, 2.0, 2.0, 1.0]
    """
    blocks, size, block = (
        jnp.asarray(blocks),
        window_size("size", size),
        window_size("block", block),
    )
    if len(size) != len(block):
        raise ValueError(f"size and block must have the same length. Got {size} and {block}.")
    if blocks.dtype == bool:
        raise TypeError("blocks are summed, so they must be numbers, but their dtype is bool.")
    window = Window.of(size, block, strides, padding, kernel_dilation, ceil_mode)
    batch, out = blocks.shape[: -len(size) - 1], blocks.shape[-len(size) - 1 : -1]
    if out != window.output or blocks.shape[-1] % window.taps or not blocks.shape[-1]:
        raise ValueError(
            f"blocks must end in the {window.output} windows of an image of size {size}, and then "
            f"a multiple of their {window.taps} taps, but its shape is {blocks.shape}."
        )
    return _call(BlockShrink, window, order, implementation, batch, blocks)


def _call(
    op: type["_BlockOp"],
    window: Window,
    order: Order,
    implementation: Implementation,
    batch: Shape,
    operand: Array,
) -> Array:
    checks.one_of("order", order, get_args(Order))
    checks.implementation(implementation)
    overlap = any(window.covers(axis) > 1 and n > 1 for axis, n in enumerate(window.output))
    if implementation is None and not overlap:
        implementation = "xla"
    return _launch.call(op(window, order == "channel"), implementation, len(batch), operand)[0]


@dataclasses.dataclass(frozen=True)
class _BlockOp(Op):
    window: Window
    by_channel: bool

    recomputes = False

    def expand(self, x: Array) -> Array:
        window = self.window
        x = lax.pad(x, jnp.zeros((), x.dtype), [(*pads, 0) for pads in (*window.padding, (0, 0))])
        # From the last axis to the first, each becomes two: (output, tap).
        for axis in reversed(range(window.rank)):
            out, size, stride = window.output[axis], window.size[axis], window.strides[axis]
            if stride == size == window.extent[axis]:
                x = lax.slice_in_dim(x, 0, out * size, axis=axis)
                x = x.reshape(*x.shape[:axis], out, size, *x.shape[axis + 1 :])
            elif size > _MOST_SLICES or (stride > 1 and out > 1):
                x = jnp.take(x, _pixels(window, axis), axis, mode="clip")
            else:
                firsts = range(0, window.extent[axis], window.dilation[axis])
                taps = [lax.slice_in_dim(x, i, i + out, axis=axis) for i in firsts]
                x = jnp.stack(taps, axis + 1)
        outputs, channel = range(0, x.ndim - 1, 2), x.ndim - 1
        row = (
            [channel, *range(1, channel, 2)]
            if self.by_channel
            else [*range(1, channel, 2), channel]
        )
        return x.transpose(*outputs, *row).reshape(*window.output, -1)


@dataclasses.dataclass(frozen=True)
class BlockExpand(_BlockOp):
    name = "block_expand"

    def xla(self, x: Array) -> list[Array]:
        return [self.expand(widen(x)).astype(x.dtype)]

    def forward(self, x: Array) -> list[Array]:
        return [kernels.expand(self.window, x, self.by_channel)]

    def backward(
        self, wanted: Sequence[bool], operands: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array]:
        return [kernels.shrink(self.window, cotangents[0], self.by_channel)]


@dataclasses.dataclass(frozen=True)
class BlockShrink(_BlockOp):
    name = "block_shrink"

    def xla(self, blocks: Array) -> list[Array]:
        rows = widen(blocks)
        image = jnp.zeros_like(rows, shape=(*self.window.image, rows.shape[-1] // self.window.taps))
        return [jax.linear_transpose(self.expand, image)(rows)[0].astype(blocks.dtype)]

    def forward(self, blocks: Array) -> list[Array]:
        return [kernels.shrink(self.window, blocks, self.by_channel)]

    def backward(
        self, wanted: Sequence[bool], operands: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array]:
        return [kernels.expand(self.window, cotangents[0], self.by_channel)]


def _pixels(window: Window, axis: int) -> Array:
    """`(outputs, taps)`: where each tap is in the padded image."""
    outputs, taps = jnp.indices((window.output[axis], window.size[axis]))
    return window.position(axis, outputs, taps) + window.padding[axis][0]
