"""Runs a function on an axis chunk by chunk, to bound its memory or its indices."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._mosaic.buffers import ALIGNMENT, own_buffers
from jaxdeform._shapes.indexing import Index, even_size


def in_chunks(
    function: Callable[[Array | None, Any], tuple[Any, Any]], arrays: Any, axis: int, most: int
) -> tuple[Any, Any]:
    """Calls `function(first, chunk)` on even chunks of a pytree, none longer than `most`.

    `first` is where the chunk starts, or None if it is the whole. `function` returns two pytrees:
    the chunks of the first are joined along `axis`, and those of the second are summed in order.
    """
    length = jax.tree.leaves(arrays)[0].shape[axis]
    if length <= most:
        return function(None, arrays)
    size = even_size(length, max(most, 1))

    def aligned(piece: Array) -> Array:
        step = math.prod(piece.shape[axis + 1 :]) * piece.dtype.itemsize
        return own_buffers(piece) if step % ALIGNMENT else piece

    def apply(first: Index, size: int) -> tuple[Any, Any]:
        chunk = jax.tree.map(
            lambda a: aligned(lax.dynamic_slice_in_dim(a, first, size, axis)), arrays
        )
        return function(jnp.asarray(first, jnp.int32), chunk)

    def add(results: tuple[Any, Any], first: Index, size: int) -> tuple[Any, Any]:
        def insert(whole: Array, piece: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, aligned(piece), first, axis)

        pieces, terms = apply(first, size)
        return jax.tree.map(insert, results[0], pieces), jax.tree.map(jnp.add, results[1], terms)

    def empty_whole(piece: jax.ShapeDtypeStruct) -> Array:
        return lax.empty((*piece.shape[:axis], length, *piece.shape[axis + 1 :]), piece.dtype)

    pieces, terms = jax.eval_shape(lambda: apply(0, size))
    results = jax.tree.map(empty_whole, pieces), jax.tree.map(jnp.zeros_like, terms)
    whole, rest = divmod(length, size)
    results = lax.fori_loop(0, whole, lambda i, results: add(results, i * size, size), results)
    return add(results, whole * size, rest) if rest else results
