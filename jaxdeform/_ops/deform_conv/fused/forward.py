"""The forward pass in one kernel, with the columns kept in registers.

    x       (images, pixels, groups, depth)
    points  (images, queries, groups, taps), each with an offset and a mask
    matrix  (parts * steps * padded features, a tile of channels)
    y       (splits, images, queries, features), to be summed

A block owns a patch of the output's pixels in one part, and its warpgroups share each step's tile
of the matrix. A warpgroup owns the sums of 64 of those pixels. It blends a step's samples, and
hands them to the tensor cores while it loads the next. A thread blends two vectors of two pixels.
Where pixels are too few to fill the GPU, the steps are split over blocks too.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, tiles
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.products import Products, Sums
from jaxdeform._mosaic.tiles import ROWS
from jaxdeform._ops.deform_conv.fused.corners import CornerLoader, Step, blend_fragments
from jaxdeform._ops.deform_conv.fused.pipeline import Feed, Pipeline
from jaxdeform._ops.deform_conv.fused.tiling import Tiling, rounded
from jaxdeform._sampling.patches import Patches
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Index, cdiv, ravel, unravel


@dataclasses.dataclass(frozen=True)
class FusedForward:
    tiling: Tiling
    products: Products
    pipeline: Pipeline
    patch_height: int
    splits: int  # which divide the steps
    prefetch: bool  # whether a step's corners are loaded before the last step's product starts


def convolve(
    config: FusedForward, sampler: WindowSampler, x: Array, points: Points, kernel: Array
) -> Array:
    tiling, products, pipeline = config.tiling, config.products, config.pipeline
    (images, queries, _, _), warpgroups = points.shape, pipeline.warpgroups
    patches = Patches.over(images, sampler.window.output, config.patch_height)
    blocks = cdiv(patches.size, warpgroups * ROWS), config.splits, tiling.parts
    out_shape = config.splits, images * queries, tiling.parts, tiling.features // tiling.width
    steps = tiling.steps // config.splits

    def pixel_of(tile: Array, row: Array) -> Array:
        return patches.pixel(tile * ROWS + row)

    def fused_forward(
        block: Array, warpgroup: Array, x: Ref, points: Points, matrix: Ref, out: Ref, *stages: Ref
    ) -> None:
        patch, split, part = unravel(block, blocks)
        tile, first = patch * warpgroups + warpgroup, split * steps
        corners = CornerLoader(sampler, x, points, pixel_of, tiling.one_group_a_step)

        def matrix_corner(i: Array) -> tuple[Array, int]:
            return (part * tiling.steps + first + i) * tiling.padded_features, 0

        feed = Feed(matrix, matrix_corner, steps, warpgroup, stages)
        pipeline.start(feed)

        def step(i: Index) -> Step:
            return Step(tile, *tiling.locate(part, first + i))

        def load(i: Index, numbers: Any) -> Any:
            stencils = corners.stencils(step(i), numbers)
            following = corners.numbers(step(i + 1))
            return following, [corners.load(stencils, step(i).channel_tile, r) for r in (0, 1)]

        def add_step(i: Array, state: tuple[Sums, Any]) -> tuple[Sums, Any]:
            sums, ahead = state
            numbers, rows = ahead if config.prefetch else load(i, ahead)
            products.wait()  # which frees the registers of the last step's columns
            columns = blend_fragments(rows)
            ahead = load(i + 1, numbers) if config.prefetch else numbers
            sums = products.multiply(sums, columns, pipeline.wait(feed, i))
            pipeline.release(feed, i - 1)
            return sums, ahead

        numbers = corners.numbers(step(0))
        state = (
            tiles.zeros(tiling.padded_features),
            load(0, numbers) if config.prefetch else numbers,
        )
        sums = products.wait(loop(steps, add_step, state)[0])
        for k, fragment in enumerate(tiles.as_fragments(sums, tiling.width)):
            pixel, vector = pixel_of(tile, tiles.row(k & 1)), tiles.vector(k >> 1)
            where = (pixel < images * queries) & (vector < out_shape[-1])
            memory.store(out, ravel((split, pixel, part, vector), out_shape), fragment, where=where)

    matrix = tiling.matrices(rounded(kernel)).swapaxes(1, 2)
    matrix = tiles.interleave(tiles.interleave(matrix, 1, run=2), 2, run=tiling.width // 4)
    dtype = x.dtype if config.splits == 1 else jnp.float32
    y = grid.run_blocks(
        fused_forward,
        (x, points, matrix.reshape(-1, tiling.tile)),
        jax.ShapeDtypeStruct((config.splits, images, queries, kernel.shape[-1]), dtype),
        blocks=blocks[0] * blocks[1] * blocks[2],
        warpgroups=warpgroups,
        scratch=pipeline.scratch(x.dtype),
    )
    return y[0] if config.splits == 1 else y.sum(0).astype(x.dtype)
