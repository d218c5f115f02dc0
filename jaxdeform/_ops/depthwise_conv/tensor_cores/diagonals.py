"""A warp's gradient to one channel's taps from a tile, as the diagonals of matrix products.

Summed over rows, the product of an octet of sources with an octet of targets has every pair of
their columns. A tap's gradient is the sum of the pairs that lie its distance apart: a diagonal.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import mma, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.mma import SIDE
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._ops.depthwise_conv.tensor_cores.bands import any_not_finite
from jaxdeform._ops.depthwise_conv.tensor_cores.planes import Octet, Plane, Region
from jaxdeform._ops.depthwise_conv.view import add_product
from jaxdeform._shapes.indexing import Index, Shape, cdiv, split_index, unravel

_QUAD = 4  # diagonals are summed so many at a time, and each lane of a quad keeps one


def tap_gradients(
    source: Region,
    sources: Plane,
    target: Region,
    targets: Plane,
    channel: Array,
    add: Callable[[Array, Array, Array], None],
) -> None:
    """Calls `add(tap, sum, where)` so that one lane has each tap."""
    tile, (height, width) = sources.planes.tile, sources.planes.size
    own = [targets.load_own(row, transposed=True) for row in range(tile.rows)]
    # A target that is not finite would make NaN with the zeros around the sources.
    probe = [registers.zeros(2)] * 2
    for halves in own:
        probe = mma.multiply(probe, halves, [registers.zeros(2, halves[0].dtype)])
    spoilt = any_not_finite(probe)

    def add_rows(strip: Index, count: int, rows: list[Any]) -> list[Any]:
        partials, first, below = [], strip * tile.rows, sources.below(strip)
        for row in range(count):
            rows = [*rows, below.load_columns(row + tile.rows - 1)]
            partials += _diagonals(_products(rows, own)[: sources.planes.reach], width)
            rows = rows[1:]
        for i in range(0, len(partials), _QUAD):
            down, octet = split_index(i + (warp.lane() & (_QUAD - 1)), cdiv(width, SIDE))
            across = octet * SIDE + ((mma.row() - mma.column()) & (SIDE - 1))
            where = (down < count) & (across < width) & (spoilt == 0)
            add((first + down) * width + across, _reduce_scatter(partials[i : i + _QUAD]), where)
        return rows

    rows = [sources.load_columns(row) for row in range(tile.rows - 1)]
    sources.planes.down_window(add_rows, rows)

    def redo(i: Array, _: None) -> None:
        tap = i * WARP + warp.lane()
        found = _by_pixels(source, target, tile.shape, *split_index(tap, width), channel)
        add(tap, found, tap < height * width)

    loop(spoilt * cdiv(height * width, WARP), redo, None)


def _products(sources: list[list[list[Array]]], targets: list[Octet]) -> list[Array]:
    """For each octet within reach, `source.T @ target` summed over the strips and their rows."""
    sums = [[registers.zeros(2)] * 2] * len(sources[0])
    for pairs, own in zip(sources, targets, strict=True):
        sums = [mma.multiply(total, pair, own) for total, pair in zip(sums, pairs, strict=True)]
    return [product for pair in sums for product in pair]


def _diagonals(products: list[Array], width: int) -> list[Array]:
    """For each 8 taps, a lane's share of the sum of diagonal `(row - column) % 8`."""
    numbers = [registers.unpack(product) for product in [*products, registers.zeros(2)]]
    diagonal = mma.row() - mma.column()
    below = [diagonal >= k for k in (0, 1)]
    partials, next_row = [], warp.lane() + _QUAD
    for near, far in itertools.pairwise(numbers[: cdiv(width, SIDE) + 1]):
        even, odd = map(jnp.where, below, near, far)
        partials.append(even + warp.shuffle(odd, next_row))
    return partials


def _reduce_scatter(partials: list[Array]) -> Array:
    """Sums each of four over the four lanes on a diagonal. A quad's `k`-th lane gets the `k`-th."""
    partials = partials + [registers.zeros()] * (_QUAD - len(partials))
    lane = warp.lane()
    for bit in (2, 1):
        upper, step = lane & bit != 0, bit * (2 * _QUAD + 1)
        other = jnp.where(upper, lane - step, lane + step)
        partials = [
            jnp.where(upper, b, a) + warp.shuffle(jnp.where(upper, a, b), other)
            for a, b in zip(partials[:bit], partials[bit:], strict=True)
        ]
    return partials[0]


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
