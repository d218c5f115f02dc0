"""Greedy suppression for a batch, a chunk of boxes at a time, in the order of their scores.

    boxes, classes  (images, 32 * words, 4) and (images, 32 * words)
    standing        (images, words): a bit for each box that is real, and not yet dropped
    overlaps        (images, words, chunk): for each box of a chunk, a bit for each earlier box that
                    is standing, and would drop it

The whole GPU finds a chunk's overlaps. Only deciding is sequential, and a warp does that for an
image, on bits. Earlier chunks are decided by then, so a box meets only those that were kept, and
memory grows as the boxes.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._boxes import overlap_above
from jaxdeform._mosaic import grid, memory, registers, warp
from jaxdeform._mosaic.buffers import own_buffers
from jaxdeform._mosaic.loops import loop, while_any
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._ops.nms.reference import by_score
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import Route
from jaxdeform._shapes.indexing import cdiv, ravel, split_index, unravel


@dataclasses.dataclass(frozen=True)
class Bits(Route):
    name = "bits"

    chunk_words: int  # at most a warp, whose lanes each hold one as they decide


def nms(
    route: Bits,
    max_outputs: int,
    boxes: Array,
    scores: Array,
    threshold: Array,
    classes: Array | None = None,
) -> list[Array]:
    order, candidates = by_score(boxes, scores)
    chunks = cdiv(order.shape[1], WARP * route.chunk_words)
    words = chunks * route.chunk_words
    order = jnp.pad(order, [(0, 0), (0, WARP * words - order.shape[1])])
    boxes = jnp.take_along_axis(boxes, order[..., None], 1)
    classes = None if classes is None else jnp.take_along_axis(classes.astype(jnp.int32), order, 1)
    word = lax.broadcasted_iota(jnp.int32, (len(order), words), 1)

    def add_chunk(number: Array, standing: Array) -> Array:
        first = number * route.chunk_words
        # Once an image has enough boxes, the kernels are left nothing to do for it.
        found = jnp.where(word < first, lax.population_count(standing), 0).sum(1, keepdims=True)
        standing = jnp.where((word < first) | (found < max_outputs), standing, 0)
        overlaps = _overlaps(route, boxes, classes, threshold, standing, first[None])
        dropped = ((overlaps != 0) & (word < first)[..., None]).any(1).astype(jnp.int32)
        kept = own_buffers(_decide(route, overlaps, dropped, standing, first[None]))
        return lax.dynamic_update_slice_in_dim(standing, kept, first, 1)

    real = ~(-1 << jnp.clip(candidates[:, None] - WARP * word, 0, WARP))
    standing = lax.fori_loop(0, chunks, add_chunk, real)
    return _listed(standing, order, max_outputs)


def _overlaps(
    route: Bits,
    boxes: Array,
    classes: Array | None,
    threshold: Array,
    standing: Array,
    first: Array,
) -> Array:
    """A thread owns one word of one box. A warp's lanes go through the same word's boxes."""
    images, words = standing.shape
    out = Spec((images, words, WARP * route.chunk_words), jnp.int32)

    def mark_overlaps(thread: Array, refs: Any, out: Ref) -> None:
        boxes, classes, threshold, standing, first = refs
        image, word, own_word, lane = unravel(thread, (images, words, route.chunk_words, WARP))
        own_word += memory.load(first, 0 * thread)
        valid = image < images

        def load(word: Array, bit: Array) -> tuple[list[Array], Any]:
            index = ravel((image, word, bit), (images, words, WARP))
            kind = None if classes is None else memory.load(classes, index, where=valid)
            return memory.load_row(boxes, index, 4, valid), kind

        def load_bits(word: Array) -> Array:
            return memory.load(standing, masked(image * words + word, valid))

        own, own_kind = load(own_word, lane)
        limit = memory.load(threshold, masked(image, valid))

        def compare(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            left, bits = state
            other, kind = load(word, warp.first_of(left) & (WARP - 1))
            close = overlap_above(limit, other, own)
            close = close if kind is None else close & (kind == own_kind)
            return left & (left - 1), bits | jnp.where(close, left & -left, 0)

        others = jnp.where((word <= own_word) & (load_bits(own_word) != 0), load_bits(word), 0)
        _, bits = loop(warp.reduce_max(registers.popcount(others)), compare, (others, 0 * others))
        earlier = jnp.where(word < own_word, bits, bits & ((1 << lane) - 1))
        memory.store(out, masked(thread, valid), earlier)

    inputs = boxes, classes, threshold, standing, first
    return grid.run(mark_overlaps, [inputs], out, threads=out.size)


def _decide(route: Bits, overlaps: Array, dropped: Array, standing: Array, first: Array) -> Array:
    """The words of a chunk's kept boxes. `dropped` are those that an earlier chunk drops."""
    images, words, chunk = overlaps.shape

    def keep_boxes(thread: Array, refs: Any, out: Ref) -> None:
        overlaps, dropped, standing, first = refs
        image, lane = split_index(thread, WARP)
        valid, first = image < images, image * words + memory.load(first, 0 * thread)

        def add_word(number: Array, kept: Array) -> Array:
            """A lane decides one box of this word, and holds the `kept` word of its own number."""
            box = number * WARP + lane

            def overlapping(word: Any) -> Array:
                return memory.load(overlaps, masked((first + word) * chunk + box, valid))

            hit = memory.load(dropped, masked(image * chunk + box, valid))
            for word in range(route.chunk_words):  # unrolled, so that all the loads overlap
                hit |= overlapping(word) & warp.shuffle(kept, word)
            stands = memory.load(standing, masked(first + number, valid)) >> lane & 1
            bits = _greedy(overlapping(number), (stands != 0) & (hit == 0))
            return jnp.where(lane == number, bits, kept)

        kept = loop(route.chunk_words, add_word, 0 * lane)
        index = image * route.chunk_words + lane
        memory.store(out, masked(index, valid & (lane < route.chunk_words)), kept)

    out = Spec((images, route.chunk_words), jnp.int32)
    return grid.run(keep_boxes, [(overlaps, dropped, standing, first)], out, threads=images * WARP)


def _greedy(dropped_by: Array, alive: Array) -> Array:
    """As in `reference`, among a warp's lanes."""

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, _ = state
        return warp.ballot(alive & (dropped_by & kept == 0)), kept

    everyone = warp.ballot(alive)
    return while_any(lambda state: state[0] != state[1], again, (everyone, 0 * everyone))[0]


def _listed(standing: Array, order: Array, max_outputs: int) -> list[Array]:
    """The indices of the first boxes that stand, and which of those entries are real."""
    lanes = lax.broadcasted_iota(jnp.int32, (*standing.shape, WARP), 2)
    kept = (standing[..., None] >> lanes & 1).reshape(order.shape)
    places = jnp.where(kept != 0, jnp.cumsum(kept, 1) - 1, max_outputs)
    indices = jnp.zeros((len(order), max_outputs), jnp.int32)
    indices = indices.at[lax.broadcasted_iota(jnp.int32, order.shape, 0), places].set(
        order, mode="drop"
    )
    return [indices, lax.broadcasted_iota(jnp.int32, indices.shape, 1) < kept.sum(1, keepdims=True)]
