"""The gradient to the image, with no atomics and so the same bits on every run.

The samples are sorted into buckets by cell. A pixel then gathers from the buckets of the cells
around it, in a fixed order.

Offsets can crowd any number of samples into one bucket. So that a pixel need not walk them all,
every whole run of a long bucket is summed beforehand, in parallel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxdeform._indexing import Index, cdiv, pick, ravel, split_index, starts, unravel
from jaxdeform._kernels import lanes
from jaxdeform._kernels.buckets import LIGHT, Buckets, Numbering, sort_samples
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Layout
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points
from jaxdeform._kernels.teams import Team, only, repeat, scaled
from jaxdeform._sampler import Sampler

_ROWS_IN_FLIGHT = 4
_RUNS_IN_FLIGHT = 2  # runs are float32 and rare, so they get no more registers than rows do


class _Span(NamedTuple):
    """Entries of a table that belong to one corner."""

    first: Array
    length: Array
    corner: Array


class _Table(NamedTuple):
    """Rows to be summed."""

    entry: Callable[[Array, Array, Array], Any]  # (valid, index, corner) to (row, weight or None)
    take: Callable[[Array], Array]  # a row to this lane's vector of it


def _team(layout, x):
    return layout.team(x)


_HEIGHT = 4
_WG = 1


def image_gradient(
    sampler: Sampler, x: Array, points: Points, layout: Layout, cotangent: Array, dtype: DTypeLike
) -> Array:
    """The gradient to `x`, of which only the shape is used, from the cotangent of the samples."""
    images, queries, groups, taps = points.shape
    team, corners = _team(layout, x), len(sampler.corners)
    # A pixel walks up to `run` entries and `queries * taps / run` runs a bucket. The first is the
    # common case, so runs are well short of the square root that would balance the two.
    run = max(64, pl.next_power_of_2(math.isqrt(queries * taps)) // 8)
    image = sampler.levels[0] if len(sampler.levels) == 1 else (sampler.pixels,)
    patches, pixel_lanes = Patches.over(images, image, height=_HEIGHT), groups * team.chunks * team.size
    numbering = Numbering.of(sampler, points)
    buckets = sort_samples(sampler, points, layout, team.width)

    def entry_table(buckets: Buckets, cotangent: Ref, column: Array) -> _Table:
        offset = layout.offset(points, column, team.width)
        return _Table(buckets.entry, lambda row: team.take(cotangent, row + offset, column))

    def sum_runs(lane: Array, buckets: Buckets, cotangent: Ref, sums: Ref) -> None:
        # A run is kept in slot `first entry // run`, so it holds that slot's last entry.
        slot, corner, chunk, _ = unravel(lane, (-1, corners, team.chunks, team.size))
        last = slot * run + (run - 1)
        first, length = buckets.span(numbering.bucket_at(buckets.keys, buckets.order, last))
        skipped = split_index(last - first, run)[0] * run
        exists = skipped + run <= length
        column = team.column(chunk)
        span = _Span(first + skipped, jnp.where(exists, run, 0), corner)
        table = entry_table(buckets, cotangent, column)
        values = _add_spans(team, table, [span], lanes.zeros(team.width), _ROWS_IN_FLIGHT)
        at = only(exists, (slot * corners + corner) * team.vectors + column)
        team.put(sums, at, column, values)

    def sum_pixels(lane: Array, buckets: Buckets, cotangent: Ref, sums: Ref, out: Ref) -> None:
        pixel, row_lane = patches.deal(lane, pixel_lanes)
        image, pixel = split_index(pixel, sampler.pixels)
        pixel = sampler.pixels - 1 - pixel  # coarse levels, which have the longest walks, go first
        group, chunk, _ = unravel(row_lane, (groups, team.chunks, team.size))
        column, valid = team.column(chunk), image < images
        runs, rests = [], []
        for cell, corner in sampler.cells_around(pixel):
            first, length = buckets.span(only(valid, numbering.bucket(image, cell, group)))
            whole, rest = split_index(length, run)
            runs.append(_Span(split_index(first, run)[0], whole, corner))
            rests.append(_Span(first + whole * run, rest, corner))

        def run_entry(valid: Array, slot: Array, corner: Array) -> tuple[Array, None]:
            return only(valid, (slot * corners + corner) * team.vectors), None

        # A run's row takes no looking up, so there is nothing for a team to share.
        run_table = _Table(run_entry, lambda row: team.take(sums, row + column, column))
        values = _add_spans(
            Team(team.width, 1, 1), run_table, runs, lanes.zeros(team.width), _RUNS_IN_FLIGHT
        )
        values = _add_spans(
            team, entry_table(buckets, cotangent, column), rests, values, _ROWS_IN_FLIGHT
        )
        row = only(valid, ravel((image, pixel, group), x.shape[:3]) * team.vectors)
        team.put(out, row + column, column, values)

    slots = max(points.count // run, 1)
    sums = jax.ShapeDtypeStruct((slots, corners, x.shape[-1]), jnp.float32)
    count = slots * corners * team.chunks * team.size
    sums = lanes.run(sum_runs, (buckets, cotangent), sums, lanes=count, warpgroups=LIGHT)
    out = jax.ShapeDtypeStruct(x.shape, dtype)
    count = patches.lanes_to_deal(pixel_lanes)
    return lanes.run(sum_pixels, (buckets, cotangent, sums), out, lanes=count, warpgroups=_WG)


def _add_spans(
    team: Team, table: _Table, spans: Sequence[_Span], values: Array, in_flight: int
) -> Array:
    """Adds the rows of these spans to `values`, reading `in_flight` of them at a time.

    The spans are walked as one list: their total varies less from pixel to pixel than each does,
    and a warp waits for its longest walk. Members look up an entry each, a turn ahead of its use.
    """
    bounds = starts([span.length for span in spans])
    shifts = [span.first - bound for span, bound in zip(spans, bounds, strict=False)]
    lookups = cdiv(in_flight, team.size)
    batch = lookups * team.size

    def look_up(turn: Index) -> list[Any]:
        entries = []
        for lookup in range(lookups):
            index = team.column(turn * lookups + lookup)
            corner = pick(index, bounds, [span.corner for span in spans])
            entries.append(
                table.entry(index < bounds[-1], index + pick(index, bounds, shifts), corner)
            )
        return entries

    def add(own: Any, member: Index, values: Array) -> Array:
        row, weight = team.share(own, member)
        term = table.take(row)
        return values + (term if weight is None else scaled(term, weight))

    def turn(i: Array, state: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        (values, entries), following = state, look_up(i + 1)
        for own in entries:
            values = repeat(team.size, functools.partial(add, own), values, in_flight)
        return values, following

    turns = lax.div(lanes.longest(bounds[-1]) + (batch - 1), batch)
    return lanes.loop(turns, turn, (values, look_up(0)))[0]
