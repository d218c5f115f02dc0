"""The forward pass, with the columns kept in registers.

A warpgroup keeps the sums of 64 pixels. It blends a step's samples, and hands them to the tensor
cores while it reads the next. A block's warpgroups share each step's tile of the kernel.
"""

from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._indexing import cdiv, split_index
from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.fused.corners import Corners
from jaxdeform._kernels.fused.plan import Plan
from jaxdeform._kernels.fused.stream import Stream
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points, blend
from jaxdeform._positions import WindowSampler

# With fewer blocks, half of the GPU would idle while each of them walks the whole window.
_FEWEST_BLOCKS = 64
_AHEAD = 1
_EARLY = True
_HEIGHT = 4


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
    patches = Patches.over(images, sampler.window.output, height=_HEIGHT * warpgroups)

    def fused_forward(
        block: Array, warpgroup: Array, x: Ref, points: Points, matrix: Ref, out: Ref, *ring: Ref
    ) -> None:
        patch, part = split_index(block, plan.parts)
        tile = patch * warpgroups + warpgroup
        corners = Corners(sampler, x, points, patches, plan.one_group_a_step)
        weights = Stream(matrix, part * plan.steps, plan.steps, warpgroup, *ring)
        weights.start()

        def accumulate(sums: Ref) -> Array:
            def add(step: Array, read) -> None:
                slots = read()
                if _EARLY:
                    plgpu.wgmma_wait(0)
                columns = corners.stagger([blend(*slot).astype(x.dtype) for slot in slots])
                if not _EARLY:
                    plgpu.wgmma_wait(0)
                tiles.multiply(sums, tiles.join(columns), weights.wait(step))
                weights.release(step - 1)

            corners.walk(plan.steps, lambda step: (tile, *plan.locate(part, step)), add, _AHEAD)
            return sums[...]

        for slot, values in enumerate(tiles.split(tiles.with_accumulator(plan.span, accumulate))):
            pixel, vector = corners.pixel(tile, slot & 1), tiles.vector(slot >> 1)
            where = (pixel < images * queries) & (vector < vectors)
            lanes.put(out, (pixel * plan.parts + part) * vectors + vector, values, where=where)

    return lanes.run_blocks(
        fused_forward,
        (x, points, tiles.interleave(plan.matrix(kernel), 1)),
        jax.ShapeDtypeStruct((images, queries, kernel.shape[-1]), x.dtype),
        blocks=cdiv(patches.size, warpgroups * tiles.SIZE) * plan.parts,
        warpgroups=warpgroups,
        scratch=Stream.scratch(plan.span, x.dtype, warpgroups),
    )
