"""The gradient to the image, with no atomics and so the same bits on every run.

The samples are sorted into buckets by cell. A pixel then gathers from the buckets of the cells
around it, in a fixed order.

Offsets can crowd any number of samples into one bucket. So that a pixel need not walk them all,
every whole run of a long bucket is summed beforehand, in parallel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxdeform._indexing import Index, cdiv, pick, split_index, starts, unravel
from jaxdeform._kernels import lanes
from jaxdeform._kernels.buckets import Buckets, sort_samples
from jaxdeform._kernels.gather import team_for
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.samples import Columns, Points
from jaxdeform._kernels.teams import Team, only, repeat, scaled
from jaxdeform._sampler import Sampler

Span = tuple[Array, Array]  # a first entry and a length


class _Table(NamedTuple):
    """Rows to be summed."""

    entry: Callable[[Array, Array, Array], Any]  # (valid, index, corner) to (row, weight or None)
    take: Callable[[Array], Array]  # a row to this lane's vector of it
    in_flight: int  # rows whose loads overlap, at a cost in registers


def image_gradient(
    sampler: Sampler, x: Array, points: Points, layout: Columns, cotangent: Array, dtype: DTypeLike
) -> Array:
    """The gradient to `x`, of which only the shape is used, from the cotangent of the samples."""
    images, queries, groups, taps = points.shape
    team, corners = team_for(x, layout), len(sampler.corners)
    # A pixel walks up to `run` entries and `queries * taps / run` runs a bucket: balance the two.
    run = max(32, pl.next_power_of_2(math.isqrt(queries * taps)) // 2)
    buckets = sort_samples(sampler, points, layout, team.width)

    def entry_table(buckets: Buckets, cotangent: Ref, column: Array) -> _Table:
        offset = layout.offset(points, column, team.width)

        def entry(valid: Array, index: Array, corner: Array) -> tuple[Array, Array]:
            row = only(valid, lanes.take(buckets.row, only(valid, index)))
            return row, lanes.take(buckets.weight, only(valid, corner * points.count + index))

        return _Table(
            entry, lambda row: lanes.take(cotangent, team.at(row + offset, column), team.width), 4
        )

    def sum_runs(lane: Array, buckets: Buckets, cotangent: Ref, sums: Ref) -> None:
        # A run is kept in slot `first entry // run`, so it holds that slot's last entry.
        slot, corner, chunk, _ = unravel(lane, (-1, corners, team.chunks, team.size))
        last = slot * run + (run - 1)
        exists = last < points.count
        bucket = lanes.take(buckets.bucket, only(exists, last))
        exists &= bucket < sampler.cells * images * groups
        first, length = buckets.span(exists, bucket)
        skipped = split_index(last - first, run)[0] * run
        exists &= skipped + run <= length
        column = team.column(chunk)
        span = first + skipped, jnp.where(exists, run, 0)
        table = entry_table(buckets, cotangent, column)
        values = _add_spans(team, table, [span], [corner], lanes.zeros(team.width))
        at = only(exists, (slot * corners + corner) * team.vectors + column)
        lanes.put(sums, team.at(at, column), values)

    def sum_pixels(lane: Array, buckets: Buckets, cotangent: Ref, sums: Ref, out: Ref) -> None:
        row, chunk, _ = unravel(lane, (-1, team.chunks, team.size))
        image, pixel, group = unravel(row, x.shape[:3])
        column, valid = team.column(chunk), image < images
        runs, rests = [], []
        for cell in sampler.cells_around(pixel):
            first, length = buckets.span(valid, (cell * images + image) * groups + group)
            whole, rest = split_index(length, run)
            runs.append((split_index(first, run)[0], whole))
            rests.append((first + whole * run, rest))

        def run_entry(valid: Array, slot: Array, corner: Array) -> tuple[Array, None]:
            return only(valid, (slot * corners + corner) * team.vectors), None

        run_table = _Table(
            run_entry, lambda row: lanes.take(sums, team.at(row + column, column), team.width), 2
        )
        values = _add_spans(team, run_table, runs, range(corners), lanes.zeros(team.width))
        table = entry_table(buckets, cotangent, column)
        values = _add_spans(team, table, rests, range(corners), values)
        lanes.put(out, team.at(only(valid, row * team.vectors + column), column), values)

    row_lanes = team.chunks * team.size
    slots = max(points.count // run, 1)
    sums = jax.ShapeDtypeStruct((slots, corners, x.shape[-1]), jnp.float32)
    sums = lanes.run(sum_runs, (buckets, cotangent), sums, lanes=slots * corners * row_lanes)
    out = jax.ShapeDtypeStruct(x.shape, dtype)
    count = math.prod(x.shape[:3]) * row_lanes
    return lanes.run(sum_pixels, (buckets, cotangent, sums), out, lanes=count)


def _add_spans(
    team: Team, table: _Table, spans: Sequence[Span], corners: Sequence[Any], values: Array
) -> Array:
    """Adds the rows of these spans to `values`. Members look up an entry each, then share it.

    The spans are walked as one list: their total varies less from pixel to pixel than each does,
    and a warp waits for its longest walk.
    """
    bounds = starts([length for _, length in spans])
    shifts = [first - bound for (first, _), bound in zip(spans, bounds, strict=False)]
    lookups = cdiv(table.in_flight, team.size)

    def turn(i: Array, values: Array) -> Array:
        for lookup in range(lookups):
            index = (i * lookups + lookup) * team.size + team.member()
            corner = pick(index, bounds, corners)
            own = table.entry(index < bounds[-1], index + pick(index, bounds, shifts), corner)

            def add(member: Index, values: Array, own: Any = own) -> Array:
                row, weight = team.share(own, member)
                term = table.take(row)
                return values + (term if weight is None else scaled(term, weight))

            values = repeat(team.size, add, values, unroll=table.in_flight)
        return values

    batch = lookups * team.size
    return lax.fori_loop(0, lax.div(lanes.longest(bounds[-1]) + (batch - 1), batch), turn, values)
