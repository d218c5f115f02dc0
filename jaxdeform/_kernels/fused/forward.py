"""The forward pass, with the columns kept in registers.

A warpgroup keeps the sums of 64 pixels. It blends a step's samples, and hands them to the tensor
cores while it reads the next. A block's warpgroups share each step's tile of the kernel.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.fused.corners import Corners, Step, blend_tile
from jaxdeform._kernels.fused.plan import Plan
from jaxdeform._kernels.fused.stream import Stream
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._shapes.indexing import Index, cdiv, split_index

# With fewer blocks, half of the GPU would idle while each of them walks the whole window.
_FEWEST_BLOCKS = 64


def is_faster(plan: Plan, points: Points) -> bool:
    images, queries, _, _ = points.shape
    blocks = plan.parts * cdiv(images * queries, _warpgroups(plan) * tiles.SIZE)
    return plan.is_full and blocks >= _FEWEST_BLOCKS


def _warpgroups(plan: Plan) -> int:
    """As many as the registers hold: blending waits on latency, which more warps hide."""
    return 4 if plan.span <= 128 else 2


def convolve(plan: Plan, sampler: WindowSampler, x: Array, points: Points, kernel: Array) -> Array:
    """`(images, queries, features)`."""
    images, queries, _, _ = points.shape
    warpgroups, vectors = _warpgroups(plan), plan.features // tiles.WIDTH
    patches = Patches.over(images, sampler.window.output, height=2 * warpgroups)

    def pixel_of(tile: Array, row: Array) -> Array:
        return patches.pixel(tile * tiles.SIZE + row)

    def fused_forward(
        block: Array, warpgroup: Array, x: Ref, points: Points, matrix: Ref, out: Ref, *ring: Ref
    ) -> None:
        patch, part = split_index(block, plan.parts)
        tile = patch * warpgroups + warpgroup
        corners = Corners(sampler, x, points, pixel_of, plan.one_group_a_step)
        weights = Stream(lambda i: plan.weights(matrix, part, i), plan.steps, warpgroup, *ring)
        weights.start()

        def step(i: Index) -> Step:
            return Step(tile, *plan.locate(part, jnp.int32(i)))

        def accumulate(sums: Ref) -> Array:
            def add(i: Array, numbers: Any) -> Any:
                stencils = corners.stencils(step(i), numbers)
                following = corners.numbers(step(i + 1))
                rows = [corners.read(stencils, step(i).chunk, r) for r in (0, 1)]
                plgpu.wgmma_wait(0)  # which frees the registers of the last step's columns
                tiles.multiply(sums, blend_tile(rows), weights.wait(i))
                weights.release(i - 1)
                return following

            lanes.loop(plan.steps, add, corners.numbers(step(0)))
            return sums[...]

        for slot, values in enumerate(tiles.split(tiles.with_accumulator(plan.span, accumulate))):
            pixel, vector = pixel_of(tile, tiles.row(slot & 1)), tiles.vector(slot >> 1)
            where = (pixel < images * queries) & (vector < vectors)
            lanes.put(out, (pixel * plan.parts + part) * vectors + vector, values, where=where)

    return lanes.run_blocks(
        fused_forward,
        (x, points, tiles.interleave(tiles.interleave(plan.matrix(kernel), 0), 1)),
        jax.ShapeDtypeStruct((images, queries, kernel.shape[-1]), x.dtype),
        blocks=cdiv(patches.size, warpgroups * tiles.SIZE) * plan.parts,
        warpgroups=warpgroups,
        scratch=Stream.scratch(plan.span, x.dtype, warpgroups),
    )
