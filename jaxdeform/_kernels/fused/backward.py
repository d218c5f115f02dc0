"""The gradients to the kernel and the points, and the columns' cotangent, in one pass.

A warpgroup keeps one step's tile of the kernel and of its gradient, and walks through a share of
the pixels. For each 64, one product gives the columns' cotangent. The corners are read once, to be
dotted with that and to be blended into columns, which a second product adds to the gradient. A
block's warpgroups share each tile of the output's cotangent.

A tile is 64 pixels in a row. Square patches would hit the L1 cache more often, but gain no time,
and the output's cotangent would have to be reordered for them.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.fused.corners import Corners, Step, blend_tile, stagger
from jaxdeform._kernels.fused.dots import point_gradients, row_dots
from jaxdeform._kernels.fused.plan import Plan
from jaxdeform._kernels.fused.stream import Stream
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Planes
from jaxdeform._kernels.samples import Points
from jaxdeform._kernels.teams import Team, put_numbers
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._shapes.indexing import Index, cdiv, unravel

_QUAD = Team(tiles.WIDTH, 4, 4)


def is_faster(plan: Plan, points: Points) -> bool:
    """With a few tiles a block, loading the kernel and writing its gradient would dominate."""
    images, queries, _, _ = points.shape
    many = plan.parts * plan.steps * images * queries >= 1024 * tiles.SIZE
    return plan.one_group_a_step and plan.is_full and many


def _warpgroups(plan: Plan) -> int:
    """As many as the registers hold. Each warp's turn takes as long however many there are."""
    return 3 if plan.span <= 128 else 2


def gradients(
    plan: Plan,
    sampler: WindowSampler,
    x: Array,
    points: Points,
    kernel: Array,
    dy: Array,
    with_columns: bool,
) -> tuple[Points, Array, Any]:
    """Those of the points, of the kernel and, if `with_columns`, of the columns as `Planes`."""
    pixels, warpgroups = math.prod(points.shape[:2]), _warpgroups(plan)
    crews = cdiv(plan.steps, warpgroups)  # the blocks that together take all steps of a part
    shares, turns = _share_out(cdiv(pixels, tiles.SIZE), plan.parts * crews)
    height = max(cdiv(pixels, 8) * 8, tiles.SIZE)  # of `dy`: TMA takes whole groups of eight rows

    def first_pixel(tile: Array) -> Array:
        """A last, short tile starts early, and leaves out the pixels that it has in common."""
        return jnp.minimum(tile * tiles.SIZE, height - tiles.SIZE)

    def pixel_of(tile: Array, row: Array) -> Array:
        pixel = first_pixel(tile) + row
        return jnp.where(pixel >= tile * tiles.SIZE, pixel, pixels)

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
        (dots, dmatrix, dcolumns), (own_weights, own_columns, loaded, *ring) = out, scratch
        share, part, crew = unravel(block, (shares, plan.parts, crews))
        own_step = crew * warpgroups + warpgroup  # a part's last block may have steps to spare
        plane, (chunk, tap) = part * plan.steps + own_step, plan.locate(part, own_step)
        corners = Corners(sampler, x, points, pixel_of, one_group_a_step=True)

        def step(turn: Index) -> Step:
            return Step(share * turns + turn, chunk, tap)

        def dy_tile(turn: Array) -> Ref:
            rows = pl.ds(pl.multiple_of(first_pixel(step(turn).tile), 8), tiles.SIZE)
            return dy.at[rows, pl.ds(part * plan.span, plan.span)]

        incoming, weights = Stream(dy_tile, turns, warpgroup, *ring), own_weights.at[warpgroup]
        incoming.start()
        source = plan.weights(matrix, part, jnp.minimum(own_step, plan.steps - 1))
        plgpu.copy_gmem_to_smem(source, weights, loaded.at[warpgroup])
        plgpu.barrier_wait(loaded.at[warpgroup])

        def start(turn: Index, numbers: Any) -> Any:
            """What is done a turn ahead. Only a narrow gradient leaves registers for both rows."""
            stencils = corners.stencils(step(turn), numbers)
            following = corners.numbers(step(turn + 1))
            ahead = range(2 if plan.span == tiles.SIZE else 1)
            return (stencils, following), [corners.read(stencils, chunk, r) for r in ahead]

        def place(turn: Array, r: Index) -> tuple[Array, Array]:
            """Whether this lane's row `r` has results, and their row in `dots` and `dcolumns`."""
            pixel = pixel_of(step(turn).tile, tiles.row(r))
            return (pixel < pixels) & (own_step < plan.steps), plane * pixels + pixel

        def put_tile(turn: Array, cotangents: Sequence[Sequence[Array]], sums: list[Array]) -> None:
            valid, row = place(turn, _QUAD.member() >> 1)
            put_numbers(dots, valid, 2 * row + (_QUAD.member() & 1), _QUAD.sum_apart(sums))
            for r, h in np.ndindex(2, 2) if with_columns else ():
                valid, row = place(turn, r)
                at = corners.vector(row, h)
                lanes.put(dcolumns, at, cotangents[r][h], where=valid, streaming=True)

        def accumulate(gradient: Ref) -> Array:
            def add(turn: Array, state: Any) -> Any:
                (stencils, numbers), rows = state
                cotangent = incoming.wait(turn)
                slots = tiles.split(_times_transposed(cotangent, weights))
                pulled_back = [stagger(slots[r::2]) for r in (0, 1)]
                rows = rows + [corners.read(stencils, chunk, r) for r in range(len(rows), 2)]
                sums = row_dots(pulled_back[0], rows[0]) + row_dots(pulled_back[1], rows[1])
                columns = own_columns.at[warpgroup, turn & 1]
                columns[...] = blend_tile(rows)
                plgpu.commit_smem()
                tiles.multiply(gradient, columns, cotangent, transpose="a")
                following = start(turn + 1, numbers)
                put_tile(turn, pulled_back, sums)
                incoming.release(turn - 1)
                return following

            lanes.loop(turns, add, start(0, corners.numbers(step(0))))
            return gradient[...]

        gradient = tiles.with_accumulator(plan.span, accumulate)
        tile = share * plan.parts * plan.steps + plane
        _put_gradient(dmatrix, tile, gradient, exists=own_step < plan.steps)

    matrix = tiles.interleave(plan.matrix(kernel), 0)
    spare = (0, height - pixels), (0, 0), (0, plan.span - plan.features)
    dy = jnp.pad(dy.reshape(pixels, plan.parts, -1), spare).reshape(height, -1)
    planes = plan.parts * plan.steps, pixels
    dots, dmatrix, dcolumns = lanes.run_blocks(
        fused_backward,
        (x, points, matrix, dy),
        (
            jax.ShapeDtypeStruct((*planes, len(sampler.corners)), jnp.float32),
            jax.ShapeDtypeStruct((shares, *matrix.shape), jnp.float32),
            jax.ShapeDtypeStruct((*planes, tiles.SIZE), x.dtype) if with_columns else None,
        ),
        blocks=shares * plan.parts * crews,
        warpgroups=warpgroups,
        scratch=[
            tiles.shared((warpgroups, tiles.SIZE, plan.span), x.dtype),
            # Two tiles, since a warp may write the next while others still multiply the last.
            tiles.shared((warpgroups, 2, tiles.SIZE, tiles.SIZE), x.dtype),
            plgpu.Barrier(num_barriers=warpgroups),
            *Stream.scratch(plan.span, x.dtype, warpgroups),
        ],
    )
    (dkernel,) = jax.linear_transpose(plan.matrix, kernel.astype(jnp.float32))(dmatrix.sum(0))
    return point_gradients(sampler, points, Planes(x.shape[-1]), dots), dkernel, dcolumns


def _times_transposed(a: Ref, b: Ref) -> Array:
    """`a @ b.T`. This also waits for the products before it."""

    def multiply(product: Ref) -> Array:
        tiles.multiply(product, a, b, transpose="b")
        return product[...]

    return tiles.with_accumulator(tiles.SIZE, multiply)


def _put_gradient(ref: Ref, tile: Array, gradient: Array, exists: Array) -> None:
    """Writes the `tile`-th 64 rows of `ref`, back in the order of the channels."""
    for slot, values in enumerate(tiles.split(gradient)):
        row = tile * tiles.SIZE + tiles.interleaved(tiles.row(slot & 1))
        numbers = lanes.unpack(values)
        for i in range(0, tiles.WIDTH, 2):
            column = tiles.interleaved(tiles.vector(slot >> 1) * tiles.WIDTH + i)
            at = (row * gradient.shape[1] + column) >> 1
            lanes.put(ref, at, lanes.pack(numbers[i : i + 2]), where=(at >= 0) & exists)


def _share_out(count: int, blocks: int) -> tuple[int, int]:
    """Splits `count` tiles into shares of `blocks` blocks each, so that their waves are full."""

    def time(shares: int) -> int:
        """In turns. Starting a block and writing its sums takes about as long as four."""
        return cdiv(shares * blocks, lanes.multiprocessors()) * (cdiv(count, shares) + 4)

    shares = min(range(1, lanes.multiprocessors() + 1), key=time)
    return shares, cdiv(count, shares)
