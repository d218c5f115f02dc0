"""Maps each row of some arrays through sums over that row, reading it once where it fits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.teams import Team, vector_width
from jaxdeform._shapes.indexing import cdiv, split_index, total

# The vectors that a lane can hold, over all arrays. A warp's worth is 4,096 16-bit numbers.
_MOST_VECTORS = 16

Terms = Callable[..., Sequence[Array]]
Finish = Callable[..., tuple[Array, Array]]


def map_rows(
    terms: Terms,
    finish: Finish,
    arrays: Sequence[Array],
    numbers: Sequence[Array],
    with_number: bool = False,
) -> list[Array]:
    """Returns `finish(*arrays, *row sums of terms(*arrays), *numbers)`, all elementwise in float32.

    `arrays` are `(rows, length)` and `numbers` are `(rows,)`. `finish` gives the new elements and
    a float32 number for their row, which is returned too `with_number`.
    """
    rows, length = arrays[0].shape
    width = vector_width(arrays[0].dtype, length)
    vectors = length // width
    parts = 1
    if vectors * len(arrays) > lanes.WARP * _MOST_VECTORS:
        # Too long for a warp's registers: sum its parts in one launch, and finish in a second.
        parts = cdiv(vectors, lanes.WARP * 4)
    # A few vectors a lane keep enough reads in flight.
    largest = min(max(pl.next_power_of_2(cdiv(vectors, 4)), 8), lanes.WARP)
    team = Team.covering(cdiv(vectors, parts) * width, width, largest)
    span = team.chunks * team.size

    def read(lane: Array, refs: Sequence[Ref]) -> tuple[Array, Array, list[Any], list[Any]]:
        """A lane's row and first column, and each chunk's place and values."""
        row, part = split_index(split_index(lane, team.size)[0], parts)
        column = part * span + team.member()
        shifts = range(0, span, team.size)
        places: list[Any] = [
            {"shift": s, "where": (row < rows) & (column + s < vectors)} for s in shifts
        ]
        take = functools.partial(lanes.take, at=row * vectors + column, width=width)
        return row, column, places, [[take(ref, **place) for ref in refs] for place in places]

    def sums_of(chunks: Sequence[Sequence[Array]]) -> list[Array]:
        columns = zip(*(terms(*map(lanes.widen, values)) for values in chunks), strict=True)
        return [team.sum(total(lanes.unpack(total(column)))) for column in columns]

    def sum_row_parts(lane: Array, arrays: Sequence[Ref], out: Sequence[Ref]) -> None:
        row, _, _, chunks = read(lane, arrays)
        for ref, value in zip(out, sums_of(chunks), strict=True):
            first = (row < rows) & (team.member() == 0)
            lanes.put(ref, split_index(lane, team.size)[0], value, where=first)

    def finish_rows(lane: Array, arrays: Sequence[Ref], given: Sequence[Ref], out: Any) -> None:
        row, column, places, chunks = read(lane, arrays)
        known = [lanes.take(ref, row, where=row < rows) for ref in given]
        known = sums_of(chunks) + known if parts == 1 else known
        spread = [lanes.pack([number] * width) for number in known]
        for place, values in zip(places, chunks, strict=True):
            elements, number = finish(*map(lanes.widen, values), *spread)
            lanes.put(out[0], row * vectors + column, elements, **place)
        if with_number:
            lanes.put(out[1], row, lanes.unpack(number)[0], where=(row < rows) & (column == 0))

    count = rows * parts * team.size
    if parts > 1:
        sums = [
            jax.ShapeDtypeStruct((rows, parts), jnp.float32) for _ in jax.eval_shape(terms, *arrays)
        ]
        sums = lanes.run(sum_row_parts, (arrays,), sums, lanes=count)
        numbers = [*(jnp.sum(part_sums, axis=1) for part_sums in sums), *numbers]
    out = [jax.ShapeDtypeStruct.like(arrays[0]), jax.ShapeDtypeStruct((rows,), jnp.float32)]
    return lanes.run(finish_rows, (arrays, numbers), out[: 1 + with_number], lanes=count)
