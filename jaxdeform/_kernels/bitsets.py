"""Sets of small numbers. Any lane can add to one, and a warp reads it back in rising order."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import WARP, Ref
from jaxdeform._shapes.indexing import cdiv, pick, starts, total

_BITS = 32
_STEPS = 16, 8, 4, 2, 1


def empty(sets: int, numbers: int) -> lanes.Zeros:
    """`sets` sets for the numbers below `numbers`. Each lane of a warp has a few words of each."""
    return lanes.Zeros((sets, WARP, cdiv(numbers, WARP * _BITS)), jnp.int32)


def insert(sets: Ref, which: Array, number: Array, where: Array) -> None:
    word = which * (WARP * sets.shape[-1]) + (number >> 5)
    lanes.set_bits(sets, word, 1 << (number & (_BITS - 1)), where)


@dataclasses.dataclass(frozen=True)
class Bitset:
    words: list[Array]
    before: Array  # how many numbers the warp's earlier lanes hold
    size: Array

    @classmethod
    def read(cls, sets: Ref, lane: Array) -> "Bitset":
        """The set that has the number of this lane's warp, or an empty one past the last."""
        exists = lane < sets.shape[0] * WARP
        words = lanes.unpack(lanes.take(sets, lane, sets.shape[-1], where=exists))
        size, before = total(map(lanes.count_bits, words)), lanes.zeros(dtype=jnp.int32)
        for step in reversed(_STEPS):
            others = lanes.swap(size, step)
            size, before = size + others, jnp.where(lane & step == 0, before, before + others)
        return cls(words, before, size)

    def nth(self, n: Array) -> Array:
        """For each lane's own `n`, which must be below `size` for the result to mean anything."""
        owner, n = _search(lambda lane: lanes.share(self.before, lane, WARP), n)
        words = [lanes.share(word, owner, WARP) for word in self.words]
        bounds = starts(list(map(lanes.count_bits, words)))[:-1]
        index, word, skipped = (pick(n, bounds, v) for v in (range(len(words)), words, bounds))
        bit, _ = _search(lambda bit: lanes.count_bits(word & ((1 << bit) - 1)), n - skipped)
        return (owner * len(words) + index) * _BITS + bit


def _search(before: Callable[[Array], Array], n: Array) -> tuple[Array, Array]:
    """The last of 32 places with at most `n` numbers before it, and how many of `n` are left."""
    place = lanes.zeros(dtype=jnp.int32)
    for step in _STEPS:
        place = jnp.where(before(place + step) <= n, place + step, place)
    return place, n - before(place)
