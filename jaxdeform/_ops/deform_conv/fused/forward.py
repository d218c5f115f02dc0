"""The forward pass in one kernel, with the columns kept in registers.

    x       (images, pixels, groups, depth)
    points  (images, queries, groups, taps), each with an offset and a mask
    matrix  (parts * steps * 64, padded features), from `Tiling.matrix`
    y       (images, queries, features)

A block owns a patch of the output's pixels in one part, and its warpgroups share each step's tile
of the matrix. A warpgroup owns the accumulator of 64 of those pixels. It blends a step's samples,
and hands them to the tensor cores while it loads the next. A thread blends 16 channels of 2 pixels.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._mosaic import grid, memory, wgmma
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.wgmma import TILE, WIDTH
from jaxdeform._ops.deform_conv.fused.corners import CornerLoader, Step, blend_tile
from jaxdeform._ops.deform_conv.fused.pipeline import Pipeline
from jaxdeform._ops.deform_conv.fused.tiling import Tiling
from jaxdeform._sampling.patches import Patches
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Index, cdiv, split_index


@dataclasses.dataclass(frozen=True)
class FusedForward:
    tiling: Tiling
    warpgroups: int
    stages: int
    patch_height: int


def convolve(
    config: FusedForward, sampler: WindowSampler, x: Array, points: Points, kernel: Array
) -> Array:
    (images, queries, _, _), tiling, warpgroups = points.shape, config.tiling, config.warpgroups
    patches = Patches.over(images, sampler.window.output, config.patch_height)
    vectors = tiling.features // WIDTH

    def pixel_of(tile: Array, row: Array) -> Array:
        return patches.pixel(tile * TILE + row)

    def fused_forward(
        block: Array, warpgroup: Array, x: Ref, points: Points, matrix: Ref, out: Ref, *stages: Ref
    ) -> None:
        patch, part = split_index(block, tiling.parts)
        tile = patch * warpgroups + warpgroup
        corners = CornerLoader(sampler, x, points, pixel_of, tiling.one_group_a_step)
        matrix_tiles = Pipeline(
            lambda i: tiling.matrix_tile(matrix, part, i), tiling.steps, warpgroup, *stages
        )
        matrix_tiles.start()

        def step(i: Index) -> Step:
            return Step(tile, *tiling.locate(part, jnp.int32(i)))

        def accumulate(accumulator: Ref) -> Array:
            def add_step(i: Array, numbers: Any) -> Any:
                stencils = corners.stencils(step(i), numbers)
                following = corners.numbers(step(i + 1))
                rows = [corners.load(stencils, step(i).channel_tile, r) for r in (0, 1)]
                plgpu.wgmma_wait(0)  # which frees the registers of the last step's columns
                wgmma.multiply(accumulator, blend_tile(rows), matrix_tiles.wait(i))
                matrix_tiles.release(i - 1)
                return following

            loop(tiling.steps, add_step, corners.numbers(step(0)))
            return accumulator[...]

        y = wgmma.with_accumulator(tiling.padded_features, accumulate)
        for k, fragment in enumerate(wgmma.split(y)):
            pixel, vector = pixel_of(tile, wgmma.row(k & 1)), wgmma.vector(k >> 1)
            where = (pixel < images * queries) & (vector < vectors)
            memory.store(
                out, (pixel * tiling.parts + part) * vectors + vector, fragment, where=where
            )

    return grid.run_blocks(
        fused_forward,
        (x, points, wgmma.interleave(wgmma.interleave(tiling.matrix(kernel), 0), 1)),
        jax.ShapeDtypeStruct((images, queries, kernel.shape[-1]), x.dtype),
        blocks=cdiv(patches.size, warpgroups * TILE) * tiling.parts,
        warpgroups=warpgroups,
        scratch=Pipeline.scratch(config.stages, tiling.padded_features, x.dtype, warpgroups),
    )
