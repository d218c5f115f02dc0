"""The gradients to where the bins' samples lie.

    table      (examples, R, bins, COLUMNS)
    each map   (examples, images, H, W, C)
    cotangent  (examples, R, bins, C)

A subwarp owns one bin, and all of its channels. Each lane works out the corners for itself, which
takes no more instructions than sharing them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop, unrolled
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._ops.roi_align.bins import COLUMNS, Bin, MapSampler
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.sampler import Stencil
from jaxdeform._shapes.indexing import Index, split_index, total

T = TypeVar("T")


class _Sample(NamedTuple):
    place: tuple[Array, Array]  # in its bin's lattice
    stencil: Stencil
    corners: list[Array]  # this lane's vector of each


def table_gradient(
    subwarp: Subwarp, table: Array, maps: Sequence[Array], cotangent: Array
) -> Array:
    rows = math.prod(table.shape[:3])

    def bin_gradients(
        thread: Array, table: Ref, maps: Sequence[Ref], cotangent: Ref, out: Ref
    ) -> None:
        row, _ = split_index(thread, subwarp.lanes)
        bin = Bin.of(memory.load_row(table, row, COLUMNS, row < rows))
        example, _ = split_index(row, math.prod(table.shape[1:3]))

        def add_slab(slab: Index, sums: list[Array]) -> list[Array]:
            vector = subwarp.vector(slab)
            index = masked(row * subwarp.vectors + vector, row < rows)
            incoming = registers.widen(subwarp.load(cotangent, index, vector))

            def add(sample: _Sample, sums: list[Array]) -> list[Array]:
                products = (incoming * registers.widen(corner) for corner in sample.corners)
                dots = [total(registers.unpack(product)) for product in products]
                slopes = (sample.stencil.slopes(axis) for axis in (0, 1))
                to_first = [total(map(jnp.multiply, dots, each)) for each in slopes]
                to_step = map(jnp.multiply, to_first, sample.place)
                return list(map(jnp.add, sums, [*to_first, *to_step]))

            return _over_samples(subwarp, maps, example, bin, vector, add, sums)

        sums = unrolled(subwarp.slabs, add_slab, [registers.zeros()] * 4)
        gradients = [bin.weight * subwarp.all_reduce(number) for number in sums]
        gradients += [registers.zeros()] * (COLUMNS - len(gradients))
        memory.store_row(out, row, gradients, (row < rows) & (subwarp.lane() == 0))

    inputs, threads = (table, maps, cotangent), rows * subwarp.lanes
    return grid.run(bin_gradients, inputs, Spec.like(table), threads=threads)


def _over_samples(
    subwarp: Subwarp,
    maps: Sequence[Ref],
    example: Array,
    bin: Bin,
    vector: Array,
    visit: Callable[[_Sample, T], T],
    state: T,
) -> T:
    """Calls `visit(sample, state)` on a bin's samples, and perhaps on more whose corners are zero.

    A thread cannot choose among refs, so each level has a loop, empty for the others' bins.
    """
    image, level = bin.image_and_level(len(maps))
    image += example * maps[0].shape[1]

    def over_level(x: Ref, rows: Array, state: T) -> T:
        sampler, columns = MapSampler.of(x), warp.reduce_max(bin.x.length)

        def over_row(i: Array, state: T) -> T:
            def at(j: Array, state: T) -> T:
                stencil = sampler.locate(image, j, [bin.y.position(i), bin.x.position(j)])
                live = (i < rows) & (j < bin.x.length)
                corners = [
                    subwarp.load(x, masked(pixel * subwarp.vectors + vector, live & inside), vector)
                    for pixel, inside in stencil.pixels()
                ]
                place = i.astype(jnp.float32), j.astype(jnp.float32)
                return visit(_Sample(place, stencil, corners), state)

            return loop(columns, at, state)

        return loop(warp.reduce_max(rows), over_row, state)

    for number, x in enumerate(maps):
        state = over_level(x, jnp.where(level == number, bin.y.length, 0), state)
    return state
