"""Runs an XLA definition on a chunk of its queries at a time, to bound its scratch.

Every chunk spans the whole batch, so a batch that is sharded stays so. The loop is a `scan` of a
checkpointed body, which JAX transforms by its own rules.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxdeform._runtime.op import AsIfLarge, Op, Spec, widen
from jaxdeform._shapes.indexing import Shape, cdiv, even_size

# The bytes of scratch for one chunk. A CPU is fastest on what its caches hold. An accelerator is
# fastest with no loop, so it gets one only where memory calls for it.
_CPU_SCRATCH = 2**24
_ACCELERATOR_SCRATCH = 3 * 2**29
# With no derivative, a CPU is fastest with no loop too. It gets one only past this much scratch.
_CPU_VALUES_SCRATCH = 2**27
# Each chunk reads the parameters and adds to their gradient, so it is several times their size.
_SCRATCH_A_PARAMETER = 8


class Chunk(NamedTuple):
    numbers: Array  # int32: which of an example's queries it holds
    on_cpu: bool = False  # whether it is known to be for a CPU, which may want another form


class Scratch(NamedTuple):
    """About the bytes that one query's gradient takes. XLA fuses less on a CPU."""

    cpu: int
    accelerator: int


class Queries(NamedTuple):
    """One example's output, as rows that can be computed apart.

    Attributes:
      rows: `rows(shared, own, chunk)` gives a row for each query of a `Chunk`. It should index
        `shared` as it comes: XLA then adds each chunk's gradient in place.
      shared: a pytree that all queries read. `rows` may get it widened to float32.
      own: a pytree whose arrays have a row for each query.
      shape: of the output, which is the rows reshaped.
      dtype: of the rows.
      scratch: for each query.
    """

    rows: Callable[[Any, Any, Chunk], Array]
    shared: Any
    own: Any
    shape: Shape
    dtype: jnp.dtype
    scratch: Scratch

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.own)[0].shape[0]

    def at_once(self) -> Array:
        everything = Chunk(lax.iota(jnp.int32, self.length))
        return self.rows(self.shared, self.own, everything).reshape(self.shape)

    def in_chunks(self, size: int, on_cpu: bool) -> Array:
        """The last chunk is filled up with the last query, so it reads no pixel that none does."""
        chunks = cdiv(self.length, size)
        # Outside the loop, so that the chunks' gradients are summed in float32.
        shared = jax.tree.map(widen, self.shared)

        # The loop's arrays are flat, since XLA's CPU code copies short last axes slowly.
        def split(array: Array) -> Array:
            if spare := chunks * size - self.length:
                filling = jnp.broadcast_to(array[-1:], (spare, *array.shape[1:]))
                array = jnp.concatenate([array, filling])
            return array.reshape(chunks, -1)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def on_chunk(first: Array, flat: Any) -> Array:
            own = jax.tree.map(lambda piece, a: piece.reshape(size, *a.shape[1:]), flat, self.own)
            numbers = jnp.minimum(first + lax.iota(jnp.int32, size), self.length - 1)
            return self.rows(shared, own, Chunk(numbers, on_cpu)).ravel()

        firsts = size * lax.iota(jnp.int32, chunks)
        rows = lax.map(lambda step: on_chunk(*step), (firsts, jax.tree.map(split, self.own)))
        return rows.ravel()[: math.prod(self.shape)].reshape(self.shape)

    def in_place(self, size: int) -> Array:
        """Like `in_chunks` on a CPU, but it copies no whole array, and its gradient would be slow.

        The last chunk may overlap the one before.
        """
        # With no axes of one, for which XLA would copy the loop's arrays into other layouts.
        own = jax.tree.map(jnp.squeeze, self.own)
        empty = jnp.zeros_like(self.at_once()).reshape(self.length, -1).squeeze()

        def on_chunk(step: Array, output: Array) -> Array:
            first = jnp.minimum(step * size, self.length - size)

            def piece(array: Array, like: Array) -> Array:
                return lax.dynamic_slice_in_dim(array, first, size).reshape(size, *like.shape[1:])

            chunk = Chunk(first + lax.iota(jnp.int32, size), on_cpu=True)
            rows = self.rows(self.shared, jax.tree.map(piece, own, self.own), chunk)
            rows = rows.reshape(size, *output.shape[1:])
            return lax.dynamic_update_slice_in_dim(output, rows, first, 0)

        chunks = jnp.int32(cdiv(self.length, size))
        return lax.fori_loop(jnp.int32(0), chunks, on_chunk, empty).reshape(self.shape)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Sizes:
    """What decides a loop, for one example."""

    length: int
    scratch: Scratch
    copies: int  # bytes that a loop adds: it lays out chunk by chunk what it reads and writes

    @classmethod
    def of(cls, queries: Queries) -> "_Sizes":
        arrays = *jax.tree.leaves(queries.own), Spec(queries.shape, queries.dtype)
        copies = 2 * sum(array.size * array.dtype.itemsize for array in arrays)
        return cls(queries.length, queries.scratch, copies)


@dataclasses.dataclass(frozen=True)
class QueryOp(Op):
    """An op with one output, whose definition is `Queries`."""

    @abc.abstractmethod
    def queries(self, *operands: Any) -> Queries:
        """For one example. This is the specification."""

    def reference(self, *operands: Array) -> list[Array]:
        return [self.queries(*operands).at_once()]

    def blanks(self, *operands: Array) -> list[Array]:
        queries = self.queries(*operands)
        return [jnp.zeros(queries.shape, queries.dtype)]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        whole = functools.partial(self.batched_reference, batch_axes)
        if _are_symbolic(operands):
            return whole(*operands)
        batch = _Batch(self, self.queries, batch_axes, operands)
        scratch, copies = batch.sizes.scratch, batch.sizes.copies
        cpu = batch.in_chunks(batch.chunk_size(_CPU_SCRATCH, scratch.cpu), True)
        cpu = batch.in_chunks(form.queries, form.on_cpu) if form else cpu
        size = batch.chunk_size(_ACCELERATOR_SCRATCH, scratch.accelerator, copies)
        elsewhere = batch.in_chunks(size, False)
        if not cpu and not elsewhere:
            return whole(*operands)
        branches = {"cpu": cpu or whole, "default": elsewhere or whole}
        return jax.checkpoint(functools.partial(lax.platform_dependent, **branches))(*operands)

    def values_by(
        self, queries: Callable[..., Queries], batch_axes: int, *operands: Array
    ) -> list[Array]:
        """`values_on_cpu`, for an op that has other `Queries` for that."""
        size = None
        if not _are_symbolic(operands):
            batch = _Batch(self, queries, batch_axes, operands)
            if batch.chunk_size(_CPU_VALUES_SCRATCH, batch.sizes.scratch.cpu):
                size = batch.chunk_size(_CPU_SCRATCH, batch.sizes.scratch.cpu)

        def values(*one: Array) -> list[Array]:
            return [queries(*one).in_place(size) if size else queries(*one).at_once()]

        return self.over_batch(values, batch_axes)(*operands)


class _Batch:
    """The loops that can take the `queries` of a whole batch."""

    def __init__(
        self, op: Op, queries: Callable[..., Queries], batch_axes: int, operands: Sequence[Array]
    ) -> None:
        self._queries, self._over = queries, functools.partial(op.over_batch, batch_axes=batch_axes)
        self._examples = math.prod(operands[0].shape[:batch_axes])
        self._parameters = sum(operands[i].size * operands[i].dtype.itemsize for i in op.parameters)
        self.sizes = jax.eval_shape(self._over(lambda *one: _Sizes.of(queries(*one))), *operands)

    def in_chunks(self, size: int | None, on_cpu: bool) -> Callable[..., Any] | None:
        if size is None:
            return None
        return self._over(lambda *one: [self._queries(*one).in_chunks(size, on_cpu)])

    def chunk_size(self, most: int, query_bytes: int, copies: int = 0) -> int | None:
        """None, unless a loop takes less scratch than doing all at once."""
        length = self.sizes.length
        if self._examples * (length * query_bytes - copies) <= most or length == 1:
            return None
        room = max(most, _SCRATCH_A_PARAMETER * self._parameters)
        return _chunk_size(length, max(room // (self._examples * query_bytes), 1))


def _are_symbolic(arrays: Sequence[Array]) -> bool:
    return any(is_symbolic_dim(size) for array in arrays for size in array.shape)


def _chunk_size(length: int, most: int) -> int:
    """One that divides `length`, which saves copying to pad it, unless that doubles the chunks."""
    fewest = cdiv(length, most)
    divisors = (length // chunks for chunks in range(fewest, 2 * fewest) if length % chunks == 0)
    return next(divisors, even_size(length, most))
