"""The gradients to the kernel and the points, and the columns' cotangent, in one pass.

    x         (images, pixels, groups, depth)
    points    (images, queries, groups, taps), each with an offset and a mask
    matrix    (parts * steps * 64, padded features), from `Tiling.matrix`
    dy        (images * queries, parts * padded features)
    dmatrix   (splits, *matrix.shape), float32, to be summed
    dcolumns  (parts * steps, images * queries, 64), which is the `Planes` layout
    dots      (parts * steps, images * queries, corners), float32, for `dots.py`

The pixels are split as in a split-K product. A block owns one split for a few steps, and its
warpgroups share each tile of `dy`. A warpgroup owns one step's tile of the matrix, and the
accumulator of its gradient. For each 64 pixels, one product gives the columns' cotangent. The
corners are loaded once, to be dotted with that and to be blended into columns, which a second
product adds to the gradient. A thread has 16 channels of 2 pixels.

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
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._mosaic import grid, memory, registers, wgmma
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._mosaic.wgmma import QUAD, TILE, WIDTH
from jaxdeform._ops.deform_conv.fused.corners import (
    CornerLoader,
    Corners,
    Step,
    blend_tile,
    swap_in_odd_quads,
)
from jaxdeform._ops.deform_conv.fused.dots import point_gradients
from jaxdeform._ops.deform_conv.fused.pipeline import Pipeline
from jaxdeform._ops.deform_conv.fused.planes import Planes
from jaxdeform._ops.deform_conv.fused.tiling import Tiling
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Index, cdiv, total, unravel

_QUAD = Subwarp(WIDTH, QUAD, QUAD)
_TMA_ROWS = 8  # a copy into swizzled memory starts and ends at a multiple of these


@dataclasses.dataclass(frozen=True)
class FusedBackward:
    tiling: Tiling
    warpgroups: int
    stages: int
    splits: int
    prefetched_rows: int  # of a thread's two, whose corners it loads a tile ahead
    dot_warpgroups: int
    dots_in_flight: int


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
    tiling, warpgroups, features = config.tiling, config.warpgroups, config.tiling.padded_features
    pixels = math.prod(points.shape[:2])
    blocks = config.splits, tiling.parts, cdiv(tiling.steps, warpgroups)
    tiles = cdiv(pixels, TILE * config.splits)  # in a split
    dy_rows = max(cdiv(pixels, _TMA_ROWS) * _TMA_ROWS, TILE)

    def first_pixel(tile: Array) -> Array:
        """A last, short tile starts early, and leaves out the pixels that it has in common."""
        return jnp.minimum(tile * TILE, dy_rows - TILE)

    def pixel_of(tile: Array, row: Array) -> Array:
        pixel = first_pixel(tile) + row
        return jnp.where(pixel >= tile * TILE, pixel, pixels)

    def fused_backward(
        block: Array,
        warpgroup: Array,
        x: Ref,
        points: Points,
        matrix: Ref,
        dy: Ref,
        out: tuple[Ref, Ref, Ref],
        *scratch: Ref,
    ) -> None:
        (dots, dmatrix, dcolumns), (matrix_tiles, column_tiles, loaded, *stages) = out, scratch
        split, part, block = unravel(block, blocks)
        own_step = block * warpgroups + warpgroup  # a part's last block may have steps to spare
        plane, (channel_tile, tap) = part * tiling.steps + own_step, tiling.locate(part, own_step)
        corners = CornerLoader(sampler, x, points, pixel_of, one_group_a_step=True)

        def step(i: Index) -> Step:
            return Step(split * tiles + i, channel_tile, tap)

        def dy_tile(i: Array) -> Ref:
            rows = pl.ds(pl.multiple_of(first_pixel(step(i).pixel_tile), _TMA_ROWS), TILE)
            return dy.at[rows, pl.ds(part * features, features)]

        dy_tiles = Pipeline(dy_tile, tiles, warpgroup, *stages)
        matrix_tile = matrix_tiles.at[warpgroup]
        dy_tiles.start()
        source = tiling.matrix_tile(matrix, part, jnp.minimum(own_step, tiling.steps - 1))
        plgpu.copy_gmem_to_smem(source, matrix_tile, loaded.at[warpgroup])
        plgpu.barrier_wait(loaded.at[warpgroup])

        def prefetch(i: Index, numbers: Any) -> Any:
            stencils = corners.stencils(step(i), numbers)
            following = corners.numbers(step(i + 1))
            rows = [corners.load(stencils, channel_tile, r) for r in range(config.prefetched_rows)]
            return (stencils, following), rows

        def output_row(i: Array, r: Index) -> tuple[Array, Array]:
            """Whether this thread's row `r` has results, and their row in `dots` and `dcolumns`."""
            pixel = pixel_of(step(i).pixel_tile, wgmma.row(r))
            return (pixel < pixels) & (own_step < tiling.steps), plane * pixels + pixel

        def store_tile(i: Array, cotangents: Sequence[Sequence[Array]], sums: list[Array]) -> None:
            valid, row = output_row(i, _QUAD.lane() >> 1)
            memory.store_row(dots, 2 * row + (_QUAD.lane() & 1), _QUAD.reduce_scatter(sums), valid)
            for r, h in np.ndindex(2, 2) if with_columns else ():
                valid, row = output_row(i, r)
                index = corners.vector(row, h)
                memory.store(dcolumns, index, cotangents[r][h], where=valid, streaming=True)

        def accumulate(accumulator: Ref) -> Array:
            def add_tile(i: Array, prefetched: Any) -> Any:
                (stencils, numbers), rows = prefetched
                incoming = dy_tiles.wait(i)
                fragments = wgmma.split(_times_transposed(incoming, matrix_tile))
                cotangents = [swap_in_odd_quads(fragments[r::2]) for r in (0, 1)]
                rows = rows + [corners.load(stencils, channel_tile, r) for r in range(len(rows), 2)]
                sums = _row_dots(cotangents[0], rows[0]) + _row_dots(cotangents[1], rows[1])
                columns = column_tiles.at[warpgroup, i & 1]
                columns[...] = blend_tile(rows)
                plgpu.commit_smem()
                wgmma.multiply(accumulator, columns, incoming, transpose="a")
                following = prefetch(i + 1, numbers)
                store_tile(i, cotangents, sums)
                dy_tiles.release(i - 1)
                return following

            loop(tiles, add_tile, prefetch(0, corners.numbers(step(0))))
            return accumulator[...]

        gradient = wgmma.with_accumulator(features, accumulate)
        tile = split * tiling.parts * tiling.steps + plane
        _store_gradient(dmatrix, tile, gradient, exists=own_step < tiling.steps)

    matrix = wgmma.interleave(tiling.matrix(kernel), 0)
    spare = (0, dy_rows - pixels), (0, 0), (0, features - tiling.features)
    dy = jnp.pad(dy.reshape(pixels, tiling.parts, -1), spare).reshape(dy_rows, -1)
    planes = tiling.parts * tiling.steps, pixels
    dots, dmatrix, dcolumns = grid.run_blocks(
        fused_backward,
        (x, points, matrix, dy),
        (
            jax.ShapeDtypeStruct((*planes, len(sampler.corners)), jnp.float32),
            jax.ShapeDtypeStruct((config.splits, *matrix.shape), jnp.float32),
            jax.ShapeDtypeStruct((*planes, TILE), x.dtype) if with_columns else None,
        ),
        blocks=math.prod(blocks),
        warpgroups=warpgroups,
        scratch=[
            wgmma.shared((warpgroups, TILE, features), x.dtype),
            # Two tiles, since a warp may write the next while others still multiply the last.
            wgmma.shared((warpgroups, 2, TILE, TILE), x.dtype),
            plgpu.Barrier(num_barriers=warpgroups),
            *Pipeline.scratch(config.stages, features, x.dtype, warpgroups),
        ],
    )
    (dkernel,) = jax.linear_transpose(tiling.matrix, kernel.astype(jnp.float32))(dmatrix.sum(0))
    dpoints = point_gradients(
        sampler, points, Planes(x.shape[-1]), dots, config.dot_warpgroups, config.dots_in_flight
    )
    return dpoints, dkernel, dcolumns


def _times_transposed(a: Ref, b: Ref) -> Array:
    """`a @ b.T`. This also waits for the products before it."""

    def multiply(product: Ref) -> Array:
        wgmma.multiply(product, a, b, transpose="b")
        return product[...]

    return wgmma.with_accumulator(TILE, multiply)


def _row_dots(cotangents: Sequence[Array], row: Sequence[Corners]) -> list[Array]:
    """This thread's part of a row's dot product with each corner, even one outside."""
    products = [
        [registers.unpack(cotangent * registers.widen(values)) for values in corners.values]
        for cotangent, corners in zip(cotangents, row, strict=True)
    ]
    return [total(first + second) for first, second in zip(*products, strict=True)]


def _store_gradient(ref: Ref, tile: Array, gradient: Array, exists: Array) -> None:
    """Stores the `tile`-th 64 rows of `ref`, back in the order of the channels."""
    for k, fragment in enumerate(wgmma.split(gradient)):
        row = tile * TILE + wgmma.interleaved(wgmma.row(k & 1))
        numbers = registers.unpack(fragment)
        for i in range(0, WIDTH, 2):
            column = wgmma.interleaved(wgmma.vector(k >> 1) * WIDTH + i)
            index = (row * gradient.shape[1] + column) >> 1
            memory.store(
                ref, index, registers.pack(numbers[i : i + 2]), where=(index >= 0) & exists
            )
