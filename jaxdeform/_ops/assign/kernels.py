"""`reference.match` for a batch, with a block for each problem.

    cost       (problems, sources, sinks)
    active     (problems, sources)
    sink_of    (problems, sources)
    source_of  (problems, sinks)

A search is a chain of short steps, each of which waits for the last. So nothing but a row of the
cost comes from global memory, and a step has one barrier. A thread owns every 128th sink, and keeps
their distances and prices in registers. Shared memory has what is indexed by a source, or what one
thread reads as it walks back along the path.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory, registers, shared_memory, warp
from jaxdeform._mosaic.loops import loop, while_any
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._ops.assign.reference import NONE
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._shapes.indexing import split_index

_BITS = 11  # of an index
LONGEST_SIDE = 2**_BITS  # at which a block has 34 KB of shared memory, and a thread 16 sinks


class _Shared(NamedTuple):
    sink_of: Ref
    source_prices: Ref
    source_of: Ref
    parents: Ref  # the source before each sink, on the shortest path to it
    # Each warp's nearest sink. Steps take turns between two halves, which saves a barrier.
    distances: Ref
    tags: Ref


@dataclasses.dataclass(frozen=True)
class Paths(Route):
    name = "paths"

    side: int  # the longer one of a problem

    @property
    def scratch(self) -> _Shared:
        sides = (jnp.int32, jnp.float32, jnp.int32, jnp.int32)
        return _Shared(
            *(shared_memory.array(self.side, dtype) for dtype in sides),
            *(shared_memory.array(2 * warp.IN_A_WARPGROUP, t) for t in (jnp.float32, jnp.int32)),
        )

    @property
    def shared_bytes(self) -> int:
        return shared_memory.size(self.scratch)


class _Search(NamedTuple):
    """As in `reference`. The last four are the same in all threads."""

    distances: list[Array]  # to each of the thread's sinks
    visited: Array  # a bit for each of those
    sink: Array
    distance: Array
    source: Array
    half: Array


def match(route: Paths, cost: Array, active: Array) -> tuple[Array, Array]:
    problems, sources, sinks = cost.shape

    def find_paths(block: Array, _: Array, cost: Ref, active: Ref, out: Any, *refs: Ref) -> None:
        shared, zero = _Shared(*refs), registers.zeros(dtype=jnp.int32)
        for index, real in _own(route.side):
            shared_memory.store(shared.sink_of, index, zero + NONE, real)
            shared_memory.store(shared.source_of, index, zero + NONE, real)
            shared_memory.store(shared.source_prices, index, registers.zeros(), real)
        shared_memory.barrier()

        def add_source(number: Array, state: tuple[list[Array], Array]) -> Any:
            (prices, feasible), start = state, zero + number
            wanted = (memory.load(active, block * sources + start) & feasible) != 0
            start = jnp.where(wanted, start, NONE)
            holders = [shared_memory.load(shared.source_of, *sink) for sink in _own(sinks)]
            search = _search(cost, block * sources, shared, holders, prices, start)
            found = search.distance < jnp.inf
            prices = _reprice(shared, search, holders, prices, start)
            _move_along(shared, jnp.where(wanted & found, search.sink, NONE))
            shared_memory.barrier()
            return prices, jnp.where(found, feasible, 0)

        free = [registers.zeros() for _ in _own(sinks)]
        feasible = loop(sources, add_source, (free, zero + 1))[1] != 0
        for result, ref in zip(out, (shared.sink_of, shared.source_of), strict=True):
            for index, real in _own(count := result.shape[1]):
                partner = jnp.where(feasible, shared_memory.load(ref, index, real), NONE)
                memory.store(result, masked(block * count + index, real), partner)

    out = tuple(Spec((problems, count), jnp.int32) for count in (sources, sinks))
    inputs = cost, active.astype(jnp.int32)
    return grid.run_blocks(find_paths, inputs, out, blocks=problems, scratch=list(route.scratch))


def _own(count: int) -> list[tuple[Array, Array]]:
    """The thread's share of so many indices, and whether each is real."""
    indices = (first + registers.thread_index() for first in range(0, count, WARPGROUP))
    return [(index, index < count) for index in indices]


def _search(
    cost: Ref, rows: Array, shared: _Shared, holders: list[Array], prices: list[Array], start: Array
) -> _Search:
    """For a problem that comes after so many `rows` of the cost."""
    sinks, zero = cost.shape[-1], registers.zeros(dtype=jnp.int32)

    def visit(search: _Search) -> _Search:
        source_price = shared_memory.load(shared.source_prices, search.source, registers.always())
        row, distances, candidates = (rows + search.source) * sinks, [], []
        for i, (sink, real) in enumerate(_own(sinks)):
            direct = memory.load(cost, masked(row + sink, real))
            through = search.distance + (direct - (source_price + prices[i]))
            is_open = real & (search.visited & (1 << i) == 0)
            shorter = is_open & (through < search.distances[i])
            shared_memory.store(shared.parents, sink, search.source, shorter)
            distances.append(jnp.where(shorter, through, search.distances[i]))
            candidates.append((jnp.where(is_open, distances[i], jnp.inf), _tag(sink, holders[i])))
        distance, tag = _nearest_in_block(shared, search.half, *_nearest(candidates))
        sink, source = _untag(tag)
        place, owner = split_index(sink, WARPGROUP)
        visited = search.visited | (owner == registers.thread_index()).astype(jnp.int32) << place
        return _Search(distances, visited, sink, distance, source, search.half ^ 1)

    far = [registers.zeros() + jnp.inf for _ in prices]
    first = _Search(far, zero, start, registers.zeros(), start, zero)
    return while_any(lambda s: (s.source != NONE) & (s.distance < jnp.inf), visit, first)


def _tag(sink: Array, holder: Array) -> Array:
    """Breaks ties as `reference` does, and brings the sink's source along without another load."""
    taken = (holder != NONE).astype(jnp.int32)
    return (taken << _BITS | sink) << _BITS | (holder & (LONGEST_SIDE - 1))


def _untag(tag: Array) -> tuple[Array, Array]:
    holder = jnp.where(tag >> 2 * _BITS != 0, tag & (LONGEST_SIDE - 1), NONE)
    return tag >> _BITS & (LONGEST_SIDE - 1), holder


def _nearest(candidates: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The least of some distances and their tags, in a tree, whose branches overlap."""
    if len(candidates) == 1:
        return candidates[0]
    (a, a_tag), (b, b_tag) = _nearest(candidates[::2]), _nearest(candidates[1::2])
    first = (a < b) | ((a == b) & (a_tag < b_tag))
    return jnp.where(first, a, b), jnp.where(first, a_tag, b_tag)


def _nearest_in_block(shared: _Shared, half: Array, *nearest: Array) -> tuple[Array, Array]:
    distance, tag = nearest
    for bit in range(WARP.bit_length() - 1):
        other = warp.shuffle_xor(distance, 1 << bit), warp.shuffle_xor(tag, 1 << bit)
        distance, tag = _nearest([(distance, tag), other])
    first, always = half * warp.IN_A_WARPGROUP, registers.always()
    shared_memory.store(shared.distances, first + warp.index(), distance, warp.lane() == 0)
    shared_memory.store(shared.tags, first + warp.index(), tag, warp.lane() == 0)
    shared_memory.barrier()

    def of_warp(number: int) -> tuple[Array, Array]:
        distance = shared_memory.load(shared.distances, first, always, number)
        return distance, shared_memory.load(shared.tags, first, always, number)

    return _nearest(list(map(of_warp, range(warp.IN_A_WARPGROUP))))


def _reprice(
    shared: _Shared, search: _Search, holders: list[Array], prices: list[Array], start: Array
) -> list[Array]:
    """Sets the sources' prices, and returns the sinks', at which the path is cheapest."""
    leads = (registers.thread_index() == 0) & (start != NONE)
    shared_memory.store(shared.source_prices, start, search.distance, leads)
    lowered = []
    for i, holder in enumerate(holders):
        visited = (search.visited & (1 << i) != 0) & (search.distance < jnp.inf)
        slack = jnp.where(visited, search.distance - search.distances[i], 0)
        held = visited & (holder != NONE)
        price = shared_memory.load(shared.source_prices, holder, held)
        shared_memory.store(shared.source_prices, holder, price + slack, held)
        lowered.append(prices[i] - slack)
    return lowered


def _move_along(shared: _Shared, last: Array) -> None:
    """One thread gives each source on the path the next sink, from the `last` one back."""

    def move(sink: Array) -> Array:
        moves = sink != NONE
        source = shared_memory.load(shared.parents, sink, moves)
        given_up = shared_memory.load(shared.sink_of, source, moves)
        shared_memory.store(shared.sink_of, source, sink, moves)
        shared_memory.store(shared.source_of, sink, source, moves)
        return jnp.where(moves, given_up, NONE)

    while_any(lambda sink: sink != NONE, move, jnp.where(registers.thread_index() == 0, last, NONE))
