"""Scales one axis, or two neighbouring axes at once. The gradient is the same with other taps.

    x    (images, rows, columns, channels)
    y    (images, output rows, output columns, channels)
    taps (outputs, most taps, 2) for each axis: a pixel, and the bits of its weight

A thread owns a vector of one output column, down a strip of rows, so it loads that column's taps
once. Neighbouring outputs read the same pixels, which the L1 cache holds. So `x` is read once and
`y` written once, with no image in between.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdeform._mosaic import grid, memory, registers
from jaxdeform._mosaic.loops import unrolled
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.resize.taps import Taps
from jaxdeform._runtime.op import Spec
from jaxdeform._shapes.indexing import Index, cdiv, ravel, total, unravel


@dataclasses.dataclass(frozen=True)
class Strips:
    width: int
    rows: int  # of a strip
    rows_in_flight: int
    taps_in_flight: int  # of a row


def scale(config: Strips, x: Array, taps: Sequence[Taps], dtype: DTypeLike) -> Array:
    """`taps` are the rows', and the columns' if there is more than one column."""
    images, rows, columns, channels = x.shape
    (height, row_taps), vectors = taps[0].pixels.shape, channels // config.width
    length, column_taps = taps[1].pixels.shape if taps[1:] else (1, 0)
    threads = images, cdiv(height, config.rows), length, vectors

    def scale_strips(thread: Array, x: Ref, tables: Sequence[Ref], out: Ref) -> None:
        image, strip, column, vector = unravel(thread, threads)
        across = [_tap(tables[1], column * column_taps + k) for k in range(column_taps)]

        def line(row: Array, wanted: Array) -> Array:
            """One row of `x`, scaled to this column. An infinity must not meet a weight of zero."""

            def load(column: Index, wanted: Array) -> Array:
                top = ravel((image, 0, column, vector), (images, rows, columns, vectors))
                index = row * (columns * vectors)
                return memory.load(x, index, config.width, offset=top, where=wanted)

            terms = [registers.scale(load(at, wanted & (w != 0)), w) for at, w in across]
            return total(terms) if terms else load(0, wanted)

        def write_row(i: Index, _: None) -> None:
            output = strip * config.rows + i
            valid = (image < images) & (output < height)

            def add_tap(k: Index, values: Array) -> Array:
                row, weight = _tap(tables[0], output * row_taps + k, valid)
                return values + registers.scale(line(row, weight != 0), weight)

            zeros = registers.zeros(config.width)
            values = unrolled(row_taps, add_tap, zeros, config.taps_in_flight)
            index = ravel((image, output, column, vector), (images, height, length, vectors))
            memory.store(out, index, values, where=valid)

        unrolled(config.rows, write_row, None, config.rows_in_flight)

    out = Spec((images, height, length, channels), dtype)
    tables = [jnp.asarray(_table(each)) for each in taps]
    return grid.run(scale_strips, (x, tables), out, threads=math.prod(threads))


def _table(taps: Taps) -> np.ndarray:
    return np.stack([taps.pixels, taps.weights.astype(np.float32).view(np.int32)], -1)


def _tap(table: Ref, index: Array, valid: Any = None) -> tuple[Array, Array]:
    pixel, bits = registers.unpack(memory.load(table, index, 2, where=valid))
    return pixel, lax.bitcast_convert_type(bits, jnp.float32)
