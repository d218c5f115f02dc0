"""The loops that a kernel may use."""

from collections.abc import Callable
from typing import TypeVar

from jax import Array, lax

from jaxdeform._mosaic import warp
from jaxdeform._shapes.indexing import Index

T = TypeVar("T")


def loop(count: Index, body: Callable[[Array, T], T], state: T) -> T:
    """`lax.fori_loop(0, count, body, state)`.

    The counter is hidden from LLVM, whose loop passes in JAX 0.11.2 can turn `i // 9 == 0` into
    `i == 0`. ptxas sees through the barrier, and so still optimises the loop.
    """
    return lax.fori_loop(0, count, lambda i, state: body(lax.optimization_barrier(i), state), state)


def when(condition: Array, body: Callable[[], None]) -> None:
    """`if condition: body()`, for a condition that a whole warp shares."""
    loop(condition.astype("int32"), lambda *_: body(), None)


def while_any(condition: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, which a warp leaves once `condition` holds in none of its lanes."""
    return lax.while_loop(lambda s: warp.anywhere(condition(s)) > 0, body, state)


def unrolled(count: int, body: Callable[[Index, T], T], state: T, unroll: int = 1) -> T:
    """`loop`, with `unroll` copies of the body, whose loads overlap. A short one is no loop."""

    def copies(first: Index, number: int, state: T) -> T:
        for i in range(number):
            state = body(first + i, state)
        return state

    iterations = count // unroll if count > unroll else 0
    if iterations:
        state = loop(iterations, lambda i, state: copies(i * unroll, unroll, state), state)
    return copies(iterations * unroll, count - iterations * unroll, state)
