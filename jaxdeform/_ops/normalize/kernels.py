"""Maps each row of some arrays through sums over that row, loading it once where it fits.

    arrays   (rows, length) each, and the result
    numbers  (rows,) each

A subwarp owns a row, which it keeps in registers, and a block some neighbouring rows. A row that is
too long for that is cut into segments, with a subwarp each: one kernel sums them, and a second
loads them again to finish.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._shapes.indexing import split_index, total

Terms = Callable[..., Sequence[Array]]
Finish = Callable[..., tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class Rows:
    subwarp: Subwarp  # which covers a segment
    segments: int


def map_rows(
    config: Rows,
    terms: Terms,
    finish: Finish,
    arrays: Sequence[Array],
    numbers: Sequence[Array],
    with_number: bool = False,
) -> list[Array]:
    """Returns `finish(*arrays, *row sums of terms(*arrays), *numbers)`, all elementwise in float32.

    `finish` gives the new elements and a float32 number for their row, which is returned too
    `with_number`.
    """
    (rows, length), subwarp, segments = arrays[0].shape, config.subwarp, config.segments
    vectors, segment_vectors = length // subwarp.width, subwarp.slabs * subwarp.lanes

    def load(thread: Array, refs: Sequence[Ref]) -> tuple[Array, Array, list[Any], list[Any]]:
        """A thread's row and first vector, and each slab's place and values."""
        row, segment = split_index(split_index(thread, subwarp.lanes)[0], segments)
        first = segment * segment_vectors + subwarp.lane()
        places: list[Any] = [
            {"offset": offset, "where": (row < rows) & (first + offset < vectors)}
            for offset in range(0, segment_vectors, subwarp.lanes)
        ]
        at = functools.partial(memory.load, index=row * vectors + first, width=subwarp.width)
        return row, first, places, [[at(ref, **place) for ref in refs] for place in places]

    def sums_of(slabs: Sequence[Sequence[Array]]) -> list[Array]:
        by_term = zip(*(terms(*map(registers.widen, values)) for values in slabs), strict=True)
        return [subwarp.all_reduce(total(registers.unpack(total(term)))) for term in by_term]

    def sum_row_segments(thread: Array, arrays: Sequence[Ref], out: Sequence[Ref]) -> None:
        row, _, _, slabs = load(thread, arrays)
        for ref, value in zip(out, sums_of(slabs), strict=True):
            leads = (row < rows) & (subwarp.lane() == 0)
            memory.store(ref, split_index(thread, subwarp.lanes)[0], value, where=leads)

    def finish_rows(thread: Array, arrays: Sequence[Ref], given: Sequence[Ref], out: Any) -> None:
        row, first, places, slabs = load(thread, arrays)
        known = [memory.load(ref, row, where=row < rows) for ref in given]
        known = sums_of(slabs) + known if segments == 1 else known
        spread = [registers.pack([number] * subwarp.width) for number in known]
        for place, values in zip(places, slabs, strict=True):
            elements, number = finish(*map(registers.widen, values), *spread)
            memory.store(out[0], row * vectors + first, elements, **place)
        if with_number:
            number = registers.unpack(number)[0]
            memory.store(out[1], row, number, where=(row < rows) & (first == 0))

    threads = rows * segments * subwarp.lanes
    if segments > 1:
        count = len(jax.eval_shape(terms, *arrays))
        sums = [jax.ShapeDtypeStruct((rows, segments), jnp.float32)] * count
        sums = grid.run(sum_row_segments, (arrays,), sums, threads=threads)
        numbers = [*(jnp.sum(of_segments, axis=1) for of_segments in sums), *numbers]
    out = [jax.ShapeDtypeStruct.like(arrays[0]), jax.ShapeDtypeStruct((rows,), jnp.float32)]
    return grid.run(finish_rows, (arrays, numbers), out[: 1 + with_number], threads=threads)
