"""A warp's gradient to one channel's taps from a tile, as the diagonals of matrix products.

Summed over rows, the product of a chunk of targets with a chunk of sources has every pair of their
columns. A tap's gradient is the sum of the pairs that lie its distance apart: a diagonal.
"""

import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import mma, registers, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._ops.depthwise_conv.bands import any_not_finite, reach
from jaxdeform._ops.depthwise_conv.planes import Chunk, Planes, Region
from jaxdeform._ops.depthwise_conv.view import add_product
from jaxdeform._shapes.indexing import Index, Shape, cdiv, split_index, unravel

_QUAD = 4  # diagonals are summed so many at a time, and each lane of a quad keeps one


def tap_gradients(
    source: Region,
    sources: Planes,
    target: Region,
    targets: Planes,
    channel: Array,
    add: Callable[[Array, Array, Array], None],
) -> None:
    """Calls `add(tap, sum, where)` so that one lane has each tap."""
    strip, (height, width) = sources.tile.strip, sources.size
    own = [targets.load_columns(channel, row) for row in range(strip)]
    # A target that is not finite would make NaN with the zeros around the sources.
    probe = [registers.zeros(2)] * 2
    for factor in itertools.chain(*own):
        probe = mma.multiply(probe, factor, [registers.zeros(2, factor[0].dtype)] * 2)
    spoilt = any_not_finite(probe)

    def add_rows(first: Index, count: int, rows: list[list[Chunk]]) -> list[list[Chunk]]:
        parts = []
        for row in range(count):
            rows = [*rows, sources.load_row(channel, first + (row + strip - 1), transposed=True)]
            parts += _diagonals(_products(own, rows, reach(sources.size)), width)
            rows = rows[1:]
        for i in range(0, len(parts), _QUAD):
            down, chunk = split_index(i + (warp.lane() & (_QUAD - 1)), cdiv(width, SIDE))
            across = chunk * SIDE + ((mma.column() - mma.row()) & (SIDE - 1))
            where = (down < count) & (across < width) & (spoilt == 0)
            add((first + down) * width + across, _reduce_scatter(parts[i : i + _QUAD]), where)
        return rows

    rows = [sources.load_row(channel, row, transposed=True) for row in range(strip - 1)]
    whole, rest = divmod(height, _QUAD)
    rows = unrolled(whole, lambda i, rows: add_rows(i * _QUAD, _QUAD, rows), rows)
    add_rows(whole * _QUAD, rest, rows)

    def redo(i: Array, _: None) -> None:
        tap = i * WARP + warp.lane()
        found = _by_pixels(source, target, sources.tile.shape, *split_index(tap, width), channel)
        add(tap, found, tap < height * width)

    loop(spoilt * cdiv(height * width, WARP), redo, None)


def _products(targets: list[list[list[Array]]], sources: list[list[Chunk]], reach: int) -> list[Array]:
    """For each `d`, the sum of `target.T @ source` over the chunks that lie `d` apart."""
    sums = [[registers.zeros(2)] * 2] * (reach + 1)
    for own, others in zip(targets, sources, strict=True):
        for i, pair in enumerate(own):
            for d, chunk in enumerate(others[2 * i :][: reach + 1]):
                sums[d] = mma.multiply(sums[d], pair, chunk)
    return [sums[d][0] + sums[d + 1][1] for d in range(reach)]


def _diagonals(products: list[Array], width: int) -> list[Array]:
    """For each 8 taps, a lane's part of the sum of diagonal `(column - row) % 8`."""
    numbers = [registers.unpack(product) for product in [*products, registers.zeros(2)]]
    parts = []
    for near, far in zip(numbers[: cdiv(width, SIDE)], numbers[1:], strict=False):
        even, odd = (jnp.where(mma.column() + k >= mma.row(), near[k], far[k]) for k in (0, 1))
        parts.append(even + warp.shuffle(odd, warp.lane() + _QUAD))
    return parts


def _reduce_scatter(parts: list[Array]) -> Array:
    """Sums each of four over the four lanes on a diagonal. A quad's `k`-th lane gets the `k`-th."""
    parts = parts + [registers.zeros()] * (_QUAD - len(parts))
    for bit in (2, 1):
        upper, step = warp.lane() & bit != 0, bit * (2 * _QUAD + 1)
        other = jnp.where(upper, warp.lane() - step, warp.lane() + step)
        parts = [
            jnp.where(upper, b, a) + warp.shuffle(jnp.where(upper, a, b), other)
            for a, b in zip(parts[:bit], parts[bit:], strict=True)
        ]
    return parts[0]


def _by_pixels(
    source: Region, target: Region, shape: Shape, down: Array, across: Array, channel: Array
) -> Array:
    """A tap's sum, with no product but those of real sources."""

    def add_pixel(i: Array, total: Array) -> Array:
        image, row, column = unravel(i, shape)
        theirs = source.view(1, (image, row + down, column + across, channel))
        own = target.view(1, (image, row, column, channel))
        return add_product(total, theirs.load((0, 0)), own.load((0, 0)), theirs.has((0, 0)))

    return registers.unpack(loop(math.prod(shape), add_pixel, registers.zeros(1)))[0]
