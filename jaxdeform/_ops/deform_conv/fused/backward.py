"""The gradients to the kernel and the points, and the columns' cotangent, in one pass.

    x         (images, pixels, groups, depth)
    points    (images, queries, groups, taps), each with an offset and a mask
    matrix    (bundles * steps * a slab of channels, padded features)
    dy        (images * queries, bundles * padded features)
    dmatrix   (splits * shares, *matrix.shape), float32, to be summed
    dcolumns  (bundles * steps, images * queries, a slab of channels), which is the `ByStep` layout
    dots      (bundles * steps, images * queries, corners), float32, for `dots.py`

The pixels are split as in a split-K product. A block owns one split for a few steps, and its
warpgroups share each tile of `dy`. A warpgroup owns one step's tile of the matrix, and the sums of
its gradient. For each 64 pixels, one product gives the columns' cotangent. The corners are loaded
once, to be dotted with that and to be blended into columns, which a second product adds to the
gradient. A thread has two vectors of two pixels.

A tile is 64 pixels in a row. Square patches would hit the L1 cache more often, but gain no time,
and `dy` would have to be reordered for them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdeform._mosaic import grid, memory, outer_products, registers, shared_memory, tiles
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.products import Products, Sums
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._mosaic.registers import always
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._mosaic.tiles import ATOM, LINE, QUAD, ROWS, Tile
from jaxdeform._ops.deform_conv.fused import repair
from jaxdeform._ops.deform_conv.fused.corners import (
    CornerLoader,
    Corners,
    Sharing,
    Step,
    swap_in_odd_quads,
    vector,
)
from jaxdeform._ops.deform_conv.fused.dots import point_gradients
from jaxdeform._ops.deform_conv.fused.layout import ByStep
from jaxdeform._ops.deform_conv.fused.pipeline import Feed, Pipeline
from jaxdeform._ops.deform_conv.fused.tiling import Tiling, rounded
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Index, cdiv, ravel, total, unravel

# Rounds of two tiles would take fewer instructions, but more registers than there are to spare.
_SHARING = Sharing(lanes=2, needed=2)


@dataclasses.dataclass(frozen=True)
class FusedBackward(Route):
    name = "fused"

    tiling: Tiling
    products: Products
    pipeline: Pipeline
    splits: int
    prefetched_rows: int  # of a thread's two, whose corners it loads a tile ahead
    dot_warpgroups: int
    dots_in_flight: int

    @property
    def scratch(self) -> list[Any]:
        warpgroups, dtype = self.pipeline.warpgroups, self.tiling.dtype
        return [
            Tile.array(warpgroups, self.tiling.slab, self.pipeline.vectors, dtype),
            # Two each, since a warp may write the next columns while others still multiply these.
            Tile.array(2 * warpgroups, ROWS, LINE, dtype),
            _SHARING.table(warpgroups, self.tiling),
            *self.pipeline.scratch(dtype),
        ]

    @property
    def shared_bytes(self) -> int:
        return shared_memory.size(self.scratch)


def bytes_a_pixel(tiling: Tiling) -> int:
    """Of scratch: `dcolumns`, `dots` and a padded copy of `dy`."""
    numbers = tiling.steps * tiling.slab + tiling.padded_features
    return tiling.bundles * (numbers * tiling.dtype.itemsize + 4 * tiling.steps * tiling.corners)


def gradients(
    config: FusedBackward,
    sampler: WindowSampler,
    x: Array,
    points: Points,
    kernel: Array,
    dy: Array,
    with_columns: bool,
) -> tuple[Points, Array, Any]:
    """Those of the points, of the kernel and, if `with_columns`, of the columns."""
    tiling, products, pipeline = config.tiling, config.products, config.pipeline
    features, vectors, warpgroups = tiling.padded_features, pipeline.vectors, pipeline.warpgroups
    pixels, all_steps = math.prod(points.shape[:2]), tiling.bundles * tiling.steps
    blocks = config.splits, tiling.bundles, cdiv(tiling.steps, warpgroups)
    count = cdiv(pixels, ROWS * config.splits)  # the tiles of pixels in a split
    dy_rows = max(cdiv(pixels, ATOM) * ATOM, ROWS)
    outer, quad = outer_products.of(products, x.dtype, features), Subwarp(tiling.width, QUAD, QUAD)

    def first_pixel(tile: Array) -> Array:
        """A last, short tile starts early, and leaves out the pixels that it has in common."""
        return jnp.minimum(tile * ROWS, dy_rows - ROWS)

    def pixel_of(tile: Array, row: Array) -> Array:
        pixel = first_pixel(tile) + row
        return jnp.where(pixel >= tile * ROWS, pixel, pixels)

    def fused_backward(
        block: Array,
        warpgroup: Array,
        x: Ref,
        points: Points,
        matrix: Ref,
        kernel: Ref,
        dy: Ref,
        out: tuple[Ref, Ref, Ref],
        *scratch: Ref,
    ) -> None:
        (dots, dmatrix, dcolumns), (matrix_tiles, column_tiles, table, *stages) = out, scratch
        split, bundle, block = unravel(block, blocks)
        own_step = block * warpgroups + warpgroup
        exists = own_step < tiling.steps  # a bundle's last block may have steps to spare
        overall_step, (slab, tap) = (
            bundle * tiling.steps + own_step,
            tiling.locate(bundle, own_step),
        )

        def step(i: Index) -> Step:
            return Step(split * count + i, slab, tap)

        def dy_corner(i: Array) -> tuple[Array, Array]:
            return first_pixel(step(i).pixel_tile), bundle * vectors

        corners = CornerLoader(
            tiling, _SHARING, sampler, x, points, step, pixel_of, table, warpgroup
        )
        feed = Feed(dy, dy_corner, count, warpgroup, stages)
        pipeline.start(feed)
        matrix_tile = Tile(matrix_tiles, warpgroup, tiling.slab, vectors)
        first_row = jnp.minimum(overall_step, all_steps - 1) * tiling.slab
        matrix_tile.copy(matrix, first_row, 0, registers.thread_index(), WARPGROUP)
        shared_memory.finish_copies()
        products.publish()

        def prefetch(i: Index) -> tuple[Any, list[list[Corners]]]:
            following = corners.numbers(i + 1)
            return following, [corners.load(i, 0, r) for r in range(config.prefetched_rows)]

        def store_columns(i: Array, rows: Sequence[Sequence[Corners]]) -> Tile:
            columns = Tile(column_tiles, 2 * warpgroup + (i & 1), ROWS, LINE)
            for r, h in np.ndindex(2, 2):
                index, below = columns.index(tiles.row(0), vector(h)), columns.distance(atoms=r)
                shared_memory.store(column_tiles, index, rows[r][h].blend(), always(), below)
            return columns

        def output_row(i: Array, r: Index) -> tuple[Array, Array]:
            """Whether this thread's row `r` has results, and their row in `dots` and `dcolumns`."""
            pixel = pixel_of(step(i).pixel_tile, tiles.row(r))
            return (pixel < pixels) & exists, overall_step * pixels + pixel

        def store_tile(i: Array, cotangents: Sequence[Sequence[Array]], sums: list[Array]) -> None:
            valid, row = output_row(i, quad.lane() >> 1)
            memory.store_row(dots, 2 * row + (quad.lane() & 1), quad.reduce_scatter(sums), valid)
            for r, h in np.ndindex(2, 2) if with_columns else ():
                valid, row = output_row(i, r)
                index = row * LINE + vector(h)
                memory.store(dcolumns, index, cotangents[r][h], where=valid, streaming=True)

        def add_tile(i: Array, state: tuple[Sums, Array, Any]) -> tuple[Sums, Array, Any]:
            gradient, witness, (numbers, rows) = state
            incoming = pipeline.wait(feed, i)
            product = products.multiply(tiles.zeros(tiling.slab), incoming, matrix_tile)
            fragments = tiles.as_fragments(products.wait(product), tiling.width)
            cotangents = [swap_in_odd_quads(fragments[r::2]) for r in (0, 1)]
            rows = rows + [corners.load(i, 0, r) for r in range(len(rows), 2)]
            sums = _row_dots(cotangents[0], rows[0]) + _row_dots(cotangents[1], rows[1])
            columns = store_columns(i, rows)
            corners.tabulate(i + 1, numbers)
            gradient = outer.add(gradient, columns, incoming)
            following = prefetch(i + 1)
            store_tile(i, cotangents, sums)
            pipeline.release(feed, i - 1)
            witness += sums[0] + sums[-1]  # a dot of each row, which is NaN if its cotangent is
            return gradient, witness, following

        def redo(n: Array, spoiled: Array) -> None:
            i, r, h, number = unravel(n, (count, 2, 2, tiling.width))
            (valid, row), place = output_row(i, r), vector(h) * tiling.width + number
            pixel, channel = row - overall_step * pixels, slab * tiling.slab + place
            valid &= spoiled
            value = repair.column_cotangent(tiling, kernel, dy, pixel, tap, channel, valid)
            memory.store(dcolumns, row * tiling.slab + place, value, where=valid)

        corners.tabulate(0, corners.numbers(0))
        gradient, witness, _ = loop(
            count, add_tile, (outer.zeros(), registers.zeros(), prefetch(0))
        )
        share, row, place, pieces = outer.pieces(gradient)
        length = features // pieces[0, 0].shape[1]
        shape = config.splits, outer.shares, all_steps, tiling.slab, length
        index = ravel((split, share, overall_step, row, place), shape)
        where = always() & (share < outer.shares) & exists
        for (down, along), values in pieces.items():
            memory.store(dmatrix, index, values, offset=down * length + along, where=where)
        if tiling.merged > 1 and with_columns:
            repair.if_nan(witness, count * 4 * tiling.width, redo)

    matrices = tiles.interleave(tiling.matrices(rounded(kernel)), 1, run=2)
    spare = (0, dy_rows - pixels), (0, 0), (0, features - tiling.features)
    dy = jnp.pad(dy.reshape(pixels, tiling.bundles, -1), spare).reshape(dy_rows, -1)
    dots, dmatrix, dcolumns = grid.run_blocks(
        fused_backward,
        (x, points, matrices.reshape(-1, features), kernel, dy),
        (
            jax.ShapeDtypeStruct((all_steps, pixels, len(sampler.corners)), jnp.float32),
            jax.ShapeDtypeStruct((config.splits * outer.shares, *matrices.shape), jnp.float32),
            jax.ShapeDtypeStruct((all_steps, pixels, tiling.slab), x.dtype)
            if with_columns
            else None,
        ),
        blocks=math.prod(blocks),
        warpgroups=warpgroups,
        scratch=config.scratch,
    )
    (dkernel,) = jax.linear_transpose(tiling.matrices, kernel.astype(jnp.float32))(dmatrix.sum(0))
    layout = ByStep(x.shape[-1], tiling.slab)
    dpoints = point_gradients(
        sampler, points, layout, dots, config.dot_warpgroups, config.dots_in_flight
    )
    return dpoints, dkernel, dcolumns


def _row_dots(cotangents: Sequence[Array], row: Sequence[Corners]) -> list[Array]:
    """This thread's share of a row's dot product with each corner, even one outside."""
    products = [
        [registers.unpack(cotangent * registers.widen(values)) for values in corners.values]
        for cotangent, corners in zip(cotangents, row, strict=True)
    ]
    return [total(first + second) for first, second in zip(*products, strict=True)]
