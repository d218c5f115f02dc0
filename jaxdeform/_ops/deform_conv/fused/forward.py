"""The forward pass in one kernel, with the columns kept in registers.

    x       (images, pixels, groups, depth)
    points  (images, queries, groups, taps), each with an offset and a mask
    matrix  (bundles * steps * padded features, a slab of channels)
    y       (images, queries, features)

A block owns a patch of the output's pixels in one bundle, and its warpgroups share each step's tile
of the matrix. A warpgroup owns the sums of 64 of those pixels. It blends a step's samples, and
hands them to the tensor cores while it loads the next. A thread blends two vectors of two pixels.

With few pixels, a warpgroup would be alone on its multiprocessor, which would idle two cycles in
three. So two take the same pixels, and the steps in turn, as in a split-K product.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, shared_memory, split_sums, tiles
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.products import Products, Sums
from jaxdeform._mosaic.tiles import ROWS
from jaxdeform._ops.deform_conv.fused import repair
from jaxdeform._ops.deform_conv.fused.corners import CornerLoader, Sharing, Step, blend_fragments
from jaxdeform._ops.deform_conv.fused.pipeline import Feed, Pipeline
from jaxdeform._ops.deform_conv.fused.tiling import Tiling, rounded
from jaxdeform._runtime.routes import Route
from jaxdeform._sampling.patches import Patches
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Index, cdiv, split_index, total


@dataclasses.dataclass(frozen=True)
class FusedForward(Route):
    name = "fused"

    tiling: Tiling
    products: Products
    pipeline: Pipeline
    patch_height: int
    splits: int  # of the steps, among neighbouring warpgroups, so a divisor of both

    @property
    def scratch(self) -> list[Any]:
        warpgroups, tiling = self.pipeline.warpgroups, self.tiling
        return [
            Sharing.of(tiling).table(warpgroups, tiling),
            split_sums.scratch(warpgroups, self.splits),
            *self.pipeline.scratch(tiling.dtype),
        ]

    @property
    def shared_bytes(self) -> int:
        return shared_memory.size(self.scratch)


def convolve(
    config: FusedForward, sampler: WindowSampler, x: Array, points: Points, kernel: Array
) -> Array:
    tiling, products, pipeline = config.tiling, config.products, config.pipeline
    (images, queries, _, _), warpgroups = points.shape, pipeline.warpgroups
    patches = Patches.over(images, sampler.window.output, config.patch_height)
    sharing, vectors = Sharing.of(tiling), tiling.features // tiling.width
    splits, steps = config.splits, tiling.steps // config.splits

    def pixel_of(tile: Array, row: Array) -> Array:
        return patches.pixel(tile * ROWS + row)

    def fused_forward(
        block: Array,
        warpgroup: Array,
        x: Ref,
        points: Points,
        matrix: Ref,
        kernel: Ref,
        out: Ref,
        *scratch: Ref,
    ) -> None:
        (patch, bundle), (table, exchange, *stages) = split_index(block, tiling.bundles), scratch
        tile, split = split_index(patch * warpgroups + warpgroup, splits)

        def step(i: Index) -> Step:
            return Step(tile, *tiling.locate(bundle, i * splits + split))

        def matrix_corner(i: Array) -> tuple[Array, int]:
            return (bundle * steps + i) * pipeline.rows, 0

        corners = CornerLoader(
            tiling, sharing, sampler, x, points, step, pixel_of, table, warpgroup
        )
        feed = Feed(matrix, matrix_corner, steps, warpgroup, stages)
        pipeline.start(feed)

        def begin_round(first: Index, numbers: Any) -> tuple[Any, Any]:
            return corners.tabulate(first, numbers), corners.numbers(first + sharing.round)

        def add_round(count: int, i: Array, state: tuple[Sums, Any]) -> tuple[Sums, Any]:
            first, (sums, (own, numbers)) = i * sharing.round, state
            for k in range(count):
                rows = [corners.load(first, k, r, own) for r in (0, 1)]
                if k + 1 == sharing.round:  # while those loads are on their way
                    own, numbers = begin_round(first + sharing.round, numbers)
                products.wait()  # which frees the registers of the last step's columns
                columns = blend_fragments(rows)
                matrices = pipeline.wait(feed, first + k)
                sums = products.multiply(sums, columns, matrices.slice(split, splits))
                pipeline.release(feed, first + k - 1)
            return sums, (own, numbers)

        rounds, rest = divmod(steps, sharing.round)
        state = tiles.zeros(tiling.padded_features), begin_round(0, corners.numbers(0))
        state = loop(rounds, functools.partial(add_round, sharing.round), state)
        sums, _ = add_round(rest, jnp.int32(rounds), state) if rest else state
        sums = split_sums.add(products.wait(sums), exchange, warpgroup, splits)

        def place(pixel: Array, h: Index) -> tuple[Array, Array]:
            """Whether a pixel's `h`-th fragment is in the output, and which vector it is."""
            vector = tiles.vector(h)
            valid = (split == 0) & (pixel < images * queries) & (vector < vectors)
            return valid, bundle * vectors + vector

        own_pixels = [pixel_of(tile, tiles.row(r)) for r in (0, 1)]
        for k, fragment in enumerate(tiles.as_fragments(sums, tiling.width)):
            valid, vector = place(pixel := own_pixels[k & 1], k >> 1)
            memory.store(out, pixel * (tiling.bundles * vectors) + vector, fragment, where=valid)

        def redo(i: Array, spoiled: Array) -> None:
            k, number = split_index(i, tiling.width)
            valid, vector = place(pixel := pixel_of(tile, tiles.row(k & 1)), k >> 1)
            feature, valid = vector * tiling.width + number, valid & spoiled
            y = repair.output(tiling, sampler, x, points, kernel, pixel, feature, valid)
            memory.store(out, pixel * out.shape[-1] + feature, y, where=valid)

        if tiling.merged > 1:
            repair.if_nan(total(registers.unpack(total(sums))), 2 * len(sums), redo)

    matrix = tiling.matrices(rounded(kernel)).swapaxes(1, 2)
    matrix = tiles.interleave(tiles.interleave(matrix, 1, run=2), 2, run=tiling.width // 4)
    return grid.run_blocks(
        fused_forward,
        (x, points, matrix.reshape(-1, tiling.slab), kernel),
        jax.ShapeDtypeStruct((images, queries, kernel.shape[-1]), x.dtype),
        blocks=cdiv(patches.size, warpgroups // splits * ROWS) * tiling.bundles,
        warpgroups=warpgroups,
        scratch=config.scratch,
    )
