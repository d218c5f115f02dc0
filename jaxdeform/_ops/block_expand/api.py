"""`block_expand` and its relatives: their documentation, and the checks of their arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform._ops.block_expand.config import default
from jaxdeform._ops.block_expand.op import BlockExpand, BlockShrink
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import REPEATING, Padding, Steps, Window, image_size, window_size

Order = Literal["channel", "tap"]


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
    x, block = as_array(x), window_size("block", block)
    batch, image, _ = checks.image(x, len(block))
    window = _window(image, block, strides, padding, kernel_dilation, ceil_mode)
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
    return _sequence(blocks, len(block))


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
        as_array(blocks),
        image_size("size", size),
        window_size("block", block),
    )
    if len(size) != len(block):
        raise ValueError(f"size and block must have the same length. Got {size} and {block}.")
    if blocks.dtype == bool:
        raise TypeError("blocks are summed, so they must be numbers, but their dtype is bool.")
    window = _window(size, block, strides, padding, kernel_dilation, ceil_mode)
    batch, out = blocks.shape[: -len(size) - 1], blocks.shape[-len(size) - 1 : -1]
    if out != window.output or blocks.shape[-1] % window.taps or not blocks.shape[-1]:
        raise ValueError(
            f"blocks must end in the {window.output} windows of an image of size {size}, and then "
            f"a multiple of their {window.taps} taps, but its shape is {blocks.shape}."
        )
    return _call(BlockShrink, window, order, implementation, batch, blocks)


def check_padding(padding: Padding) -> None:
    if isinstance(padding, str) and padding.upper() in REPEATING:
        raise ValueError(f"padding={padding!r} is for convolutions. Pad with jnp.pad beforehand.")


def _window(
    image: Shape, block: Shape, strides: Steps, padding: Padding, dilation: Steps, ceil_mode: bool
) -> Window:
    check_padding(padding)
    return Window.of(image, block, strides, padding, dilation, checks.flag("ceil_mode", ceil_mode))


@functools.partial(jax.jit, static_argnums=1)
def _sequence(blocks: Array, rank: int) -> tuple[Array, Array, Array]:
    batch, out, _ = checks.image(blocks, rank)
    images = math.prod(batch)
    starts = jnp.arange(images + 1, dtype=jnp.int32) * math.prod(out)
    dims = jnp.broadcast_to(jnp.array(out, jnp.int32), (images, rank))
    return lax.collapse(blocks, 0, -1), starts, dims


def _call(
    op: type[BlockExpand | BlockShrink],
    window: Window,
    order: Order,
    implementation: Implementation,
    batch: Shape,
    operand: Array,
) -> Array:
    checks.one_of("order", order, get_args(Order))
    check_implementation(implementation)
    padded = (size + sum(pads) for size, pads in zip(window.image, window.padding, strict=True))
    checks.addressable("The padded image", (*batch, *padded, operand.shape[-1]))
    checks.addressable("The windows", (*batch, *window.output, window.taps, operand.shape[-1]))
    implementation = implementation or default(window)
    return call(op(window, order == "channel"), implementation, len(batch), operand)[0]
