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

from jaxdeform._kernels import lanes
from jaxdeform._kernels.buckets import Buckets, Numbering, sort_samples
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.layouts import Layout, team_for
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points
from jaxdeform._kernels.teams import Team, only, repeat, scaled
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import Index, cdiv, pick, ravel, split_index, starts, unravel

_RUNS_IN_FLIGHT = 2  # runs are float32 and rare, so they get no more registers than rows do


class _Span(NamedTuple):
    """Entries of a table, and the corner whose share goes to each of the sums being made."""

    first: Array
    length: Array
    corners: Sequence[Index]


class _Table(NamedTuple):
    """Rows to be summed."""

    entry: Callable[..., Any]  # (valid, index, corners) to a row, and a weight or None a corner
    take: Callable[[Array], Array]  # a row to this lane's vector of it


def image_gradient(
    sampler: Sampler, x: Array, points: Points, layout: Layout, cotangent: Array, dtype: DTypeLike
) -> Array:
    """The gradient to `x`, of which only the shape is used, from the cotangent of the samples."""
    images, queries, groups, taps = points.shape
    (team, in_flight), corners = _readers(sampler, x, points, layout), len(sampler.corners)
    # A pixel walks up to `run` entries and `queries * taps / run` runs a bucket. The first is the
    # common case, so runs are well short of the square root that would balance the two.
    # Each possible run costs a team, and only a pyramid's coarse levels usually have any.
    shortest = 128 if len(sampler.levels) == 1 else 64
    run = max(shortest, pl.next_power_of_2(math.isqrt(queries * taps)) // 8)
    image = sampler.levels[0] if len(sampler.levels) == 1 else (sampler.pixels,)
    # Lanes on their own share no cache lines across groups, so a block takes more pixels instead.
    height, line, warpgroups = (8, 2, 2) if team.size == 1 and groups > 1 else (4, 8, 1)
    patches = Patches.over(images, image, height, line)
    pixel_lanes, numbering = groups * team.chunks * team.size, Numbering.of(sampler, points)
    buckets = sort_samples(sampler, points, layout, team.width, run)

    def entry_table(buckets: Buckets, cotangent: Ref, column: Array) -> _Table:
        offset = layout.offset(points, column, team.width)
        return _Table(buckets.entry, lambda row: team.take(cotangent, row + offset, column))

    def sum_runs(lane: Array, buckets: Buckets, cotangent: Ref, sums: Ref) -> None:
        # A run is kept in slot `first entry // run`, so it holds that slot's last entry.
        slot, chunk, _ = unravel(lane, (-1, team.chunks, team.size))
        last, column = slot * run + (run - 1), team.column(chunk)
        exists = last < points.count
        first, length = buckets.span(only(exists, lanes.take(buckets.owners, slot, where=exists)))
        skipped = split_index(last - first, run)[0] * run
        exists = skipped + run <= length
        span = _Span(first + skipped, jnp.where(exists, run, 0), range(corners))
        table, zeros = entry_table(buckets, cotangent, column), [lanes.zeros(team.width)] * corners
        for corner, values in enumerate(_add_spans(team, table, [span], zeros, in_flight)):
            at = only(exists, (slot * corners + corner) * team.vectors + column)
            team.put(sums, at, column, values)

    def run_entry(valid: Array, slot: Array, corner: Sequence[Array]) -> tuple[Array, list[None]]:
        return only(valid, (slot * corners + corner[0]) * team.vectors), [None]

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
            runs.append(_Span(split_index(first, run)[0], whole, [corner]))
            rests.append(_Span(first + whole * run, rest, [corner]))

        # A run's row takes no looking up, so there is nothing for a team to share.
        table = _Table(run_entry, lambda row: team.take(sums, row + column, column))
        values = [lanes.zeros(team.width)]
        values = _add_spans(Team(team.width, 1, 1), table, runs, values, _RUNS_IN_FLIGHT)
        table = entry_table(buckets, cotangent, column)
        values = _add_spans(team, table, rests, values, in_flight)
        row = only(valid, ravel((image, pixel, group), x.shape[:3]) * team.vectors)
        team.put(out, row + column, column, values[0])

    slots = len(buckets.owners)
    sums = jax.ShapeDtypeStruct((slots, corners, x.shape[-1]), jnp.float32)
    sums = lanes.run(sum_runs, (buckets, cotangent), sums, lanes=slots * team.chunks * team.size)
    out, count = jax.ShapeDtypeStruct(x.shape, dtype), patches.lanes_to_deal(pixel_lanes)
    return lanes.run(
        sum_pixels, (buckets, cotangent, sums), out, lanes=count, warpgroups=warpgroups
    )


def _readers(sampler: Sampler, x: Array, points: Points, layout: Layout) -> tuple[Team, int]:
    """A row's team, and how many rows it reads at a time."""
    team = team_for(layout, x)
    # Where finding the samples is most of the work, half as many lanes repeat it.
    whole = team.size >= 4 and layout.together(x) % (team.size * team.width) == 0
    if whole and points.are_sparse(sampler):
        return Team(2 * team.width, team.vectors // 2, team.size // 2), 16 // team.size
    return team, 8 if team.size == 8 else 4


def _add_spans(
    team: Team, table: _Table, spans: Sequence[_Span], values: list[Array], in_flight: int
) -> list[Array]:
    """Adds the rows of these spans to each of `values`, reading `in_flight` of them at a time.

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
            corners = [
                pick(index, bounds, c) for c in zip(*(span.corners for span in spans), strict=True)
            ]
            entries.append(
                table.entry(index < bounds[-1], index + pick(index, bounds, shifts), corners)
            )
        return entries

    def add(own: Any, member: Index, values: list[Array]) -> list[Array]:
        row, weights = team.share(own, member)
        term = table.take(row)
        return [
            v + (term if w is None else scaled(term, w))
            for v, w in zip(values, weights, strict=True)
        ]

    def turn(i: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        (values, entries), following = state, look_up(i + 1)
        for own in entries:
            values = repeat(team.size, functools.partial(add, own), values, in_flight)
        return values, following

    turns = lax.div(lanes.longest(bounds[-1]) + (batch - 1), batch)
    return lanes.loop(turns, turn, (values, look_up(0)))[0]
