"""Greedy suppression for one image, a tile of boxes at a time.

A tile is compared with the boxes kept so far, and then with itself. So time grows as the boxes
times the kept boxes, and memory only as the boxes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxdeform._boxes import Corners, overlap_above
from jaxdeform._runtime.sharding import vary_together

_TILE = 256  # boxes. A tile's overlaps then fit a CPU's cache.


class _Boxes(NamedTuple):
    corners: Corners
    classes: Array | None
    indices: Array


def nms(
    max_outputs: int, boxes: Array, scores: Array, threshold: Array, classes: Array | None = None
) -> tuple[Array, Array]:
    count = scores.shape[0]
    size = _TILE if is_symbolic_dim(count) else max(min(count, _TILE), 1)
    order, candidates = by_score(boxes, scores)
    ordered = _Boxes(
        jnp.unstack(boxes[order], axis=-1), None if classes is None else classes[order], order
    )
    # With room for a last tile. A box of zeros overlaps nothing.
    ordered = jax.tree.map(lambda array: jnp.pad(array, (0, size)), ordered)
    lane = lax.iota(jnp.int32, size)

    def tile_of(boxes: _Boxes, first: Array) -> _Boxes:
        return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, first, size), boxes)

    def unfinished(state: Any) -> Array:
        first, _, found = state
        return (first < candidates) & (found < max_outputs)

    def add_tile(state: Any) -> Any:
        first, kept, found = state
        tile = tile_of(ordered, first)

        def compare(number: Array, alive: Array) -> Array:
            return alive & ~_overlaps(tile_of(kept, number * size), tile, threshold).any(0)

        alive = lax.fori_loop(0, (found + size - 1) // size, compare, first + lane < candidates)
        alive = _greedy(_overlaps(tile, tile, threshold) & (lane[:, None] < lane[None]), alive)
        front, added = jnp.argsort(~alive, stable=True), alive.sum(dtype=jnp.int32)

        def append(kept: Array, array: Array) -> Array:
            survivors = jnp.where(lane < added, array[front], 0)
            return lax.dynamic_update_slice_in_dim(kept, survivors, found, 0)

        return first + size, jax.tree.map(append, kept, tile), found + added

    none = jax.tree.map(lambda array: jnp.zeros_like(array, shape=max_outputs + size), ordered)
    zero = jnp.zeros_like(candidates)
    _, kept, found = lax.while_loop(unfinished, add_tile, (zero, none, zero))
    return kept.indices[:max_outputs], lax.iota(jnp.int32, max_outputs) < found


def by_score(boxes: Array, scores: Array) -> tuple[Array, Array]:
    """The order in which to visit the boxes, and how many come before the padding."""
    real = (scores > -jnp.inf) & ~jnp.isnan(boxes).any(-1)
    order = jnp.argsort(jnp.where(real, -scores, jnp.inf), stable=True).astype(jnp.int32)
    order, _ = vary_together([order, scores])  # which `argsort` forgets under `shard_map`
    return order, real.sum(-1, dtype=jnp.int32)


def _overlaps(rows: _Boxes, columns: _Boxes, threshold: Array) -> Array:
    pairs = [c[:, None] for c in rows.corners], [c[None] for c in columns.corners]
    close = overlap_above(threshold, *pairs)
    if rows.classes is None or columns.classes is None:
        return close
    return close & (rows.classes[:, None] == columns.classes[None])


def _greedy(drops: Array, alive: Array) -> Array:
    """Which of `alive` stay, where a box that stays `drops` some later ones.

    Each round settles at least one more box, from the front. A few rounds usually settle all.
    """

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, _ = state
        return alive & ~(drops & kept[:, None]).any(0), kept

    return lax.while_loop(lambda state: (state[0] != state[1]).any(), again, (alive, ~alive))[0]
