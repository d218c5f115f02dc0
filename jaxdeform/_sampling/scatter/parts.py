"""Adds the sums of crowded bins' extra parts to the result, in a fixed order.

    parts   (the most that there can be, the pixels in a bin's reach, depth), float32
    result  (images, pixels, groups, depth)

There is a block for each part. A bin's blocks share out the vectors in its reach, and a thread
adds up one vector over all the parts. Where several crowded bins reach a pixel, the first of them
adds the others' parts too.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref, masked, vector_width
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._sampling.scatter.lists import Lists
from jaxdeform._sampling.scatter.tiles import Tiles
from jaxdeform._shapes.indexing import cdiv, every, ravel, split_index, total, unravel, within


def add_parts(tiles: Tiles, lists: Lists, parts: Array, result: Array, in_flight: int) -> Array:
    width = vector_width(parts.dtype, parts.shape[-1])
    row = parts.shape[-1] // width
    vectors = parts.shape[1] * row  # of a part

    def join_parts(thread: Array, lists: Lists, parts: Ref, result: Ref) -> None:
        part, thread = split_index(thread, WARPGROUP)
        owner = lists.owner(part)
        image, group, bin = unravel(jnp.maximum(owner, 0), lists.bins.shape[:3])
        listed = lists.bin(owner)
        own, stride = part - listed.first_part, jnp.maximum(listed.parts, 1)

        def add_vector(i: Array, _: None) -> None:
            number, vector = split_index((own + i * stride) * WARPGROUP + thread, row)
            level, pixel = tiles.in_reach(bin, number)
            is_due = every([owner >= 0, number < parts.shape[1], *map(within, pixel, level.size)])

            def add_source(which: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                sums, is_first = state
                other, number, exists = tiles.reaching(level, pixel, which)
                source = lists.bin(masked(owner - bin + other, is_due & exists))
                first = (source.first_part * parts.shape[1] + number) * row + vector

                def add(j: Array, sums: Array) -> Array:
                    numbers = (j * in_flight + k for k in range(in_flight))
                    loads = (
                        memory.load(parts, first + n * vectors, width, where=n < source.parts)
                        for n in numbers
                    )
                    return total([sums, *loads])

                sums = loop(warp.iterations(source.parts, in_flight), add, sums)
                return sums, jnp.where((source.parts > 0) & (other < bin), 0 * number, is_first)

            place = image, level.first_pixel + ravel(pixel, level.size), group, vector
            index = ravel(place, (*result.shape[:3], row))
            state = registers.widen(memory.load(result, index, width, where=is_due)), 0 * index + 1
            sums, is_first = loop(math.prod(tiles.sources), add_source, state)
            memory.store(result, index, sums, where=is_due & (is_first != 0))

        turns = jnp.where(owner >= 0, cdiv(vectors, WARPGROUP) - own, 0)
        loop(warp.iterations(turns, stride), add_vector, None)

    return grid.run(join_parts, (lists, parts), result, threads=len(parts) * WARPGROUP)
