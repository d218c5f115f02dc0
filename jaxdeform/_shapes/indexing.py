"""Index arithmetic, and small reductions, that work alike in XLA and inside a kernel."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

Shape = tuple[int, ...]
Index = Array | int


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def even_size(whole: int, most: int) -> int:
    """The size of the fewest equal pieces, none over `most`, that cover `whole`."""
    return cdiv(whole, cdiv(whole, most))


def split_index(index: Array, size: Index) -> tuple[Array, Array]:
    """`divmod` of an index that is not negative. Unsigned, it needs the fewest instructions."""
    if isinstance(size, int) and size.bit_count() == 1:
        quotient = lax.shift_right_logical(index, jnp.asarray(size.bit_length() - 1, index.dtype))
    else:
        unsigned = jnp.dtype(f"u{index.dtype.itemsize}")
        quotient = lax.div(index.astype(unsigned), jnp.asarray(size, unsigned)).astype(index.dtype)
    return quotient, index - quotient * size


def scale_index(index: Array, numerator: int, denominator: int) -> Array:
    """`index * numerator // denominator`, exactly, for an index from 0 to the denominator."""
    product = numerator * denominator
    if not is_symbolic_dim(product) and product < 2**31:
        return split_index(index * numerator, denominator)[0]
    # Long multiplication, which keeps what is left below the denominator, and so within 32 bits.
    quotient = rest = index * 0
    for bit in reversed(range(31)):
        doubled, rest = split_index(2 * rest, denominator)
        added, rest = split_index(
            rest + (index >> bit & 1) * (numerator % denominator), denominator
        )
        quotient = 2 * quotient + doubled + added
    return index * (numerator // denominator) + quotient


def unravel(index: Array, shape: Sequence[Index]) -> list[Array]:
    """Row-major coordinates. An index past the end shows in the first, which does not wrap."""
    coordinates = []
    for size in reversed(shape[1:]):
        index, coordinate = split_index(index, size)
        coordinates.append(coordinate)
    return [index, *reversed(coordinates)]


def ravel(coordinates: Sequence[Index], shape: Sequence[Index]) -> Any:
    """The inverse of `unravel`."""
    index = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        index = index if _is(size, 1) else index * size
        index = index if _is(coordinate, 0) else index + coordinate
    return index


def starts(lengths: Sequence[Index]) -> list[Any]:
    """Where each of these spans starts when they are laid end to end, and where the last ends."""
    return list(itertools.accumulate(lengths, initial=0))


def span_of(ends: Array, indices: Array, unroll: bool = False) -> Array:
    """`jnp.searchsorted(ends, indices, side="right")`, for XLA, at a symbolic length too."""
    length = ends.shape[0]
    bits = 30 if is_symbolic_dim(length) else length.bit_length()

    def halve(found: Array, step: Array) -> tuple[Array, None]:
        further = jnp.minimum(found + step, length)
        passed = ends.at[further - 1].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(passed <= indices, further, found), None

    steps = 1 << lax.iota(jnp.int32, bits)
    return lax.scan(halve, jnp.zeros_like(indices), steps, reverse=True, unroll=unroll)[0]


def within(index: Array, size: Index) -> Array:
    """`0 <= index < size`, in one comparison."""
    return index.astype(jnp.uint32) < jnp.asarray(size, jnp.uint32)


def every(conditions: Iterable[Any]) -> Any:
    """The conjunction of arrays, among which a plain True costs nothing."""
    arrays = [condition for condition in conditions if condition is not True]
    return functools.reduce(operator.and_, arrays) if arrays else True


def total(terms: Iterable[Array]) -> Array:
    """`sum`, without the addition of zero that a compiler must keep for floats."""
    return functools.reduce(operator.add, terms)


def pick(index: Array, bounds: Sequence[Index], values: Sequence[Any]) -> Any:
    """`values[i]` for the span `bounds[i] <= index < bounds[i + 1]`, or else the last value."""
    picked = values[0]
    for bound, value in zip(bounds[1:], values[1:], strict=False):
        picked = jnp.where(index < bound, picked + 0 * index, value)  # see `_mosaic` for the zero
    return picked


def _is(index: Index, number: int) -> bool:
    """Whether that is known while tracing. Each equation of a kernel takes time to lower."""
    return isinstance(index, int) and index == number
