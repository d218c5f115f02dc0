"""The gradients to the kernel and the points, and the columns' cotangent, in one pass.

A warpgroup keeps one step's tile of the kernel and of its gradient, and walks through a share of
the pixels. For each 64, one product gives the columns' cotangent. The corners are read once, to be
dotted with that and to be blended into columns, which a second product adds to the gradient. A
block's warpgroups share each tile of the output's cotangent.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._indexing import Shape, cdiv, ravel, split_index, unravel
from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.buckets import LIGHT
from jaxdeform._kernels.fused.corners import Corners
from jaxdeform._kernels.fused.plan import Plan
from jaxdeform._kernels.fused.stream import Stream
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points, Sample, blend
from jaxdeform._kernels.teams import Team, put_numbers, take_numbers, total
from jaxdeform._positions import WindowSampler

_HEIGHT = 8
_AHEAD = 1
_MMA = True
_FIRST = False


def is_faster(plan: Plan, points: Points) -> bool:
    """With a few tiles a block, loading the kernel and writing its gradient would dominate."""
    images, queries, _, _ = points.shape
    return plan.is_full and plan.parts * plan.steps * images * queries >= 1024 * tiles.SIZE


def _warpgroups(plan: Plan) -> int:
    return 3 if plan.span <= 128 else 2


def gradients(
    plan: Plan,
    sampler: WindowSampler,
    x: Array,
    points: Points,
    kernel: Array,
    dy: Array,
    with_columns: bool,
) -> tuple[Points, Array, Array | None]:
    """Those of the points and the kernel, and the cotangent of `(images, queries, taps, C)`."""
    images, queries, groups, taps = points.shape
    vectors, pieces = groups * x.shape[-1] // tiles.WIDTH, cdiv(x.shape[-1], tiles.SIZE)
    grid: Shape = sampler.window.output if points.first is None else (queries,)
    patches, warpgroups = Patches.over(images, grid, _HEIGHT), _warpgroups(plan)
    crews = cdiv(plan.steps, warpgroups)  # the blocks that together take all steps of a part
    shares, turns = _share_out(cdiv(patches.size, tiles.SIZE), plan.parts * crews)
    quad = Team(tiles.WIDTH, 4, 4)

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
        step = crew * warpgroups + warpgroup
        chunk, tap = plan.locate(part, step)
        corners = Corners(sampler, x, points, patches, one_group_a_step=True)
        incoming = Stream(dy, (part * shares + share) * turns, turns, warpgroup, *ring)
        incoming.start()
        first_row = (part * plan.steps + jnp.minimum(step, plan.steps - 1)) * tiles.SIZE
        weights = own_weights.at[warpgroup]
        plgpu.copy_gmem_to_smem(matrix.at[pl.ds(first_row, tiles.SIZE)], weights, loaded.at[warpgroup])
        plgpu.barrier_wait(loaded.at[warpgroup])

        def put_tile(tile: Array, cotangents: Sequence[Array], sums: Sequence[Array]) -> None:
            group, piece = split_index(chunk, pieces)
            if _MMA:
                for r in 0, 1:
                    pixel = corners.pixel(tile, r)
                    at = ravel((piece, pixel, group, tap), (-1, images * queries, groups, taps))
                    valid = (pixel < images * queries) & (tap < taps)
                    put_numbers(dots, valid & (quad.member() == lanes.dot_holder()), at, sums[r])
            else:
                pixel = corners.pixel(tile, quad.member() >> 1)
                at = ravel((piece, pixel, group, tap, quad.member() & 1), (-1, images * queries, groups, taps, 2))
                put_numbers(dots, (pixel < images * queries) & (tap < taps), at, quad.sum_apart(sums))
            for slot, values in enumerate(cotangents if with_columns else ()):
                pixel, vector = corners.pixel(tile, slot & 1), corners.vector(chunk, slot >> 1)
                where = (pixel < images * queries) & (tap < taps) & (vector < vectors)
                lanes.put(dcolumns, (pixel * taps + tap) * vectors + vector, values, where=where)

        def accumulate(gradient: Ref) -> Array:
            def add(turn: Array, read) -> None:
                slots = None if _FIRST else read()
                tile, dy_tile = share * turns + turn, incoming.wait(turn)

                def pull_back(product: Ref) -> Array:
                    tiles.multiply(product, dy_tile, weights, transpose="b")
                    return product[...]

                product = tiles.with_accumulator(tiles.SIZE, pull_back)
                cotangents = corners.stagger(tiles.split(product.astype(x.dtype) if _MMA else product))
                slots = slots or read()
                incoming.release(turn - 1)
                sums = (_quad_dots if _MMA else _dots)(cotangents, [values for values, _ in slots])
                columns = own_columns.at[warpgroup, turn & 1]
                columns[...] = tiles.join(corners.stagger([blend(*slot).astype(x.dtype) for slot in slots]))
                plgpu.commit_smem()
                tiles.multiply(gradient, columns, dy_tile, transpose="a")
                put_tile(tile, cotangents, sums)

            corners.walk(turns, lambda turn: (share * turns + turn, chunk, tap), add, _AHEAD)
            return gradient[...]

        for slot, values in enumerate(tiles.split(tiles.with_accumulator(plan.span, accumulate))):
            row = share * matrix.shape[0] + first_row + tiles.row(slot & 1)
            at = row * (plan.span // tiles.WIDTH) + tiles.vector(slot >> 1)
            lanes.put(dmatrix, at, values, where=(at >= 0) & (tap < taps))

    matrix = plan.matrix(kernel)
    dy = patches.reorder(dy.reshape(images * queries, plan.parts, -1))
    spare = shares * turns * tiles.SIZE - len(dy), 0, plan.span - plan.features
    dy = jnp.pad(dy, [(0, size) for size in spare]).swapaxes(0, 1).reshape(-1, plan.span)
    dots, dmatrix, dcolumns = lanes.run_blocks(
        fused_backward,
        (x, points, matrix, dy),
        (
            jax.ShapeDtypeStruct((pieces, points.count, len(sampler.corners)), jnp.float32),
            jax.ShapeDtypeStruct((shares, *matrix.shape), jnp.float32),
            jax.ShapeDtypeStruct((images, queries, taps, vectors * tiles.WIDTH), x.dtype)
            if with_columns
            else None,
        ),
        blocks=shares * plan.parts * crews,
        warpgroups=warpgroups,
        scratch=[
            tiles.shared((warpgroups, tiles.SIZE, plan.span), x.dtype),
            tiles.shared((warpgroups, 2, tiles.SIZE, tiles.SIZE), x.dtype),
            plgpu.Barrier(num_barriers=warpgroups),
            *Stream.scratch(plan.span, x.dtype, warpgroups),
        ],
    )
    unarrange = jax.linear_transpose(plan.matrix, kernel.astype(jnp.float32))
    (dkernel,) = unarrange(tiles.interleave(dmatrix.sum(0), 1))
    return _point_gradients(sampler, points, dots), dkernel, dcolumns


def _share_out(count: int, blocks: int) -> tuple[int, int]:
    """Splits `count` tiles into shares of `blocks` blocks each, so that their waves are full."""

    def time(shares: int) -> int:
        """In turns. Starting a block and writing its sums takes about as long as four."""
        return cdiv(shares * blocks, lanes.multiprocessors()) * (cdiv(count, shares) + 4)

    shares = min(range(1, lanes.multiprocessors() + 1), key=time)
    return shares, cdiv(count, shares)


def _quad_dots(cotangents, corners):
    def row(a, b):
        return lanes.pack(lanes.unpack(a) + lanes.unpack(b))

    return [lanes.quad_dots(row(*cotangents[r::2]), list(map(row, *corners[r::2]))) for r in (0, 1)]


def _dots(cotangents: Sequence[Array], corners: Sequence[Sequence[Array]]) -> list[Array]:
    """For each of a lane's two rows in turn, its share of each corner's dot product."""
    products = [
        [lanes.unpack(lanes.widen(cotangent) * lanes.widen(corner)) for corner in values]
        for cotangent, values in zip(cotangents, corners, strict=True)
    ]
    return [total(a + b) for r in (0, 1) for a, b in zip(*products[r::2], strict=True)]


def _point_gradients(sampler: WindowSampler, points: Points, dots: Array) -> Points:
    """From the `(pieces, samples, corners)` dot products, a piece for each chunk of channels."""
    pieces, count, corners = dots.shape

    def sum_dots(lane: Array, points: Points, dots: Ref, out: Points) -> None:
        sample = Sample.read(sampler, points, *unravel(lane, points.shape))
        terms = [take_numbers(dots, sample.valid, i * count + lane, corners) for i in range(pieces)]
        sample.put_gradients(out, list(map(total, zip(*terms, strict=True))))

    return lanes.run(sum_dots, (points, dots), points.gradient_types(), lanes=count, warpgroups=LIGHT)
