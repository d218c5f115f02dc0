"""The matching of least cost, by shortest augmenting paths.

The side with fewer members are the sources, and the other the sinks. Each source in turn finds the
cheapest chain of moves that ends at a free sink, by Dijkstra's search. A price on each source and
sink keeps the costs that the search sees from being negative.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

NONE = -1
# A path's length sums many costs. Past this size, they are scaled down by it, so no sum overflows.
_HEADROOM = 2.0**32


class _Matching(NamedTuple):
    sink_of: Array  # for each source
    source_of: Array  # for each sink
    source_prices: Array
    sink_prices: Array
    feasible: Array


class _Search(NamedTuple):
    distances: Array  # to each sink
    parents: Array  # the source before each sink, on the shortest path to it
    visited: Array
    sink: Array  # the last that was visited
    distance: Array  # to that
    source: Array  # which holds that sink, and is to be searched from next


# From a `(..., sources, sinks)` cost and which sources take part: each source's sink, and each
# sink's source.
Match = Callable[[Array, Array], tuple[Array, Array]]


def assign(match: Match, cost: Array, mask: Array | None = None) -> list[Array]:
    """What happens around the search, for the kernel too. It has the batch axes of `match`."""
    *batch, rows, columns = cost.shape
    mask = jnp.ones((*batch, columns), bool) if mask is None else mask
    if 0 in cost.shape:
        return [jnp.zeros_like(mask, jnp.int32), jnp.zeros_like(mask)]
    cost = jnp.where(mask[..., None, :], cost, jnp.inf)
    sound = (cost > -jnp.inf).all((-2, -1))[..., None]
    largest = jnp.where(jnp.isfinite(cost), abs(cost), 0).max((-2, -1), keepdims=True)
    cost *= jnp.where(largest > jnp.finfo(cost.dtype).max / _HEADROOM, 1 / _HEADROOM, 1)

    enough_rows = mask.sum(-1, keepdims=True) <= rows
    row_of, _ = match(_above_least(cost.mT), mask & sound & enough_rows)
    if any(map(is_symbolic_dim, (rows, columns))) or columns > rows:
        # Only one of the two has any source to match.
        active = jnp.broadcast_to(sound & ~enough_rows, (*batch, rows))
        row_of = jnp.where(enough_rows, row_of, match(_above_least(cost), active)[1])
    return [jnp.maximum(row_of, 0), row_of != NONE]


def _above_least(cost: Array) -> Array:
    """Every source pays for one sink, so its least cost changes no choice, and only costs bits."""
    least = cost.min(-1, keepdims=True)
    return cost - jnp.where(least < jnp.inf, least, 0)


def match(cost: Array, active: Array) -> tuple[Array, Array]:
    """A `Match` for one problem."""
    queue, count = jnp.argsort(~active, stable=True).astype(jnp.int32), active.sum()

    def add_source(state: tuple[Array, _Matching]) -> tuple[Array, _Matching]:
        turn, matching = state
        return turn + 1, _augment(matching, _search(cost, matching, queue[turn]), queue[turn])

    sink_of, source_of = (jnp.full_like(side, NONE, jnp.int32) for side in (cost[:, 0], cost[0]))
    prices = jnp.zeros_like(cost[:, 0]), jnp.zeros_like(cost[0])
    empty = _Matching(sink_of, source_of, *prices, jnp.ones_like(count, bool))
    _, matching = lax.while_loop(
        lambda state: (state[0] < count) & state[1].feasible,
        add_source,
        (jnp.zeros_like(count), empty),
    )
    sink_of, source_of = (jnp.where(matching.feasible, side, NONE) for side in matching[:2])
    return sink_of, source_of


def _search(cost: Array, matching: _Matching, start: Array) -> _Search:
    """Visits one more sink in each step, until that is free, or no other can be reached."""
    free = matching.source_of == NONE

    def visit(search: _Search) -> _Search:
        source = search.source
        prices = matching.source_prices[source] + matching.sink_prices
        through = search.distance + (cost[source] - prices)
        shorter = ~search.visited & (through < search.distances)
        distances = jnp.where(shorter, through, search.distances)
        open_ = jnp.where(search.visited, jnp.inf, distances)
        distance = open_.min()
        # A free sink wins a tie. Otherwise, among equal costs, a search visits every taken one.
        sink = lax.argmax(jnp.where(open_ == distance, 1 + free.astype(jnp.int32), 0), 0, jnp.int32)
        return _Search(
            distances,
            jnp.where(shorter, source, search.parents),
            search.visited | (lax.iota(jnp.int32, free.shape[0]) == sink),
            sink,
            distance,
            matching.source_of[sink],
        )

    def goes_on(search: _Search) -> Array:
        return (search.source != NONE) & (search.distance < jnp.inf)

    far, here = jnp.full_like(cost[0], jnp.inf), jnp.zeros_like(cost[0, 0])
    first = _Search(
        far, jnp.zeros_like(matching.source_of), jnp.zeros_like(free), start, here, start
    )
    return lax.while_loop(goes_on, visit, first)


def _augment(matching: _Matching, search: _Search, start: Array) -> _Matching:
    """Moves each source on the path to the next sink, and sets prices at which that is cheapest."""
    feasible = search.distance < jnp.inf
    slack = jnp.where(search.visited, search.distance - search.distances, 0)
    held = jnp.where(matching.sink_of == NONE, 0, slack[matching.sink_of])

    def move(state: Any) -> Any:
        sink, sink_of, source_of = state
        source = search.parents[sink]
        return sink_of[source], sink_of.at[source].set(sink), source_of.at[sink].set(source)

    last = jnp.where(feasible, search.sink, NONE)
    _, sink_of, source_of = lax.while_loop(lambda s: s[0] != NONE, move, (last, *matching[:2]))
    source_prices = (matching.source_prices + held).at[start].add(search.distance)
    return _Matching(sink_of, source_of, source_prices, matching.sink_prices - slack, feasible)
