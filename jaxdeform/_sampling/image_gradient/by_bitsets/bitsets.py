"""Sets of small numbers. Any thread can add to one, and a warp reads it back in rising order."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import memory, registers, warp
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._shapes.indexing import cdiv, pick, starts, total

_WORD_SHIFT = 5
_WORD_BITS = 1 << _WORD_SHIFT
_HALVINGS = 16, 8, 4, 2, 1  # of a warp's lanes, or of a word's bits


def empty(sets: int, numbers: int) -> Array:
    """`sets` sets for the numbers below `numbers`. Each lane of a warp has a few words of each."""
    return jnp.zeros((sets, WARP, cdiv(numbers, WARP * _WORD_BITS)), jnp.int32)


def insert(sets: Ref, which: Array, number: Array, where: Array) -> None:
    word = which * (WARP * sets.shape[-1]) + (number >> _WORD_SHIFT)
    memory.atomic_or(sets, word, 1 << (number & (_WORD_BITS - 1)), where)


@dataclasses.dataclass(frozen=True)
class Bitset:
    words: list[Array]
    before: Array  # how many numbers the warp's earlier lanes hold
    size: Array

    @classmethod
    def load(cls, sets: Ref, thread: Array) -> "Bitset":
        """The set that has the number of this thread's warp, or an empty one past the last."""
        exists = thread < sets.shape[0] * WARP
        words = registers.unpack(memory.load(sets, thread, sets.shape[-1], where=exists))
        size, before = total(map(registers.popcount, words)), registers.zeros(dtype=jnp.int32)
        for bit in reversed(_HALVINGS):
            others = warp.shuffle_xor(size, bit)
            size, before = size + others, jnp.where(thread & bit == 0, before, before + others)
        return cls(words, before, size)

    def nth(self, n: Array) -> Array:
        """For each lane's own `n`, which must be below `size` for the result to mean anything."""
        owner, n = _search(lambda lane: warp.shuffle(self.before, lane), n)
        words = [warp.shuffle(word, owner) for word in self.words]
        bounds = starts(list(map(registers.popcount, words)))[:-1]
        index, word, skipped = (pick(n, bounds, v) for v in (range(len(words)), words, bounds))
        bit, _ = _search(lambda bit: registers.popcount(word & ((1 << bit) - 1)), n - skipped)
        return (owner * len(words) + index) * _WORD_BITS + bit


def _search(before: Callable[[Array], Array], n: Array) -> tuple[Array, Array]:
    """The last of 32 places with at most `n` numbers before it, and how many of `n` are left."""
    place = registers.zeros(dtype=jnp.int32)
    for half in _HALVINGS:
        place = jnp.where(before(place + half) <= n, place + half, place)
    return place, n - before(place)
