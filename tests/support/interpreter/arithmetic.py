"""What `registers` and `warp` mean, in the few primitives that `evaluate` takes."""

import jax.numpy as jnp
from jax import lax

from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._mosaic.registers import thread_index


def read_thread_index():
    return lax.iota(jnp.int32, WARPGROUP)


def zeros(width=None, dtype=jnp.float32):
    return jnp.zeros((WARPGROUP, width) if width else WARPGROUP, dtype)


def widen(values):
    return values.astype(jnp.float32)


def popcount(words):
    return lax.population_count(words)


def exp2(values):
    return lax.exp2(values)


def reciprocal(values):
    return 1 / values


def pack(numbers):
    return lax.concatenate([n if n.ndim == 2 else lax.expand_dims(n, [1]) for n in numbers], 1)


def unpack(values):
    return [lax.index_in_dim(values, i, 1, keepdims=False) for i in range(values.shape[1])]


def add_scaled(total, values, factor):
    assert total.dtype == values.dtype == factor.dtype == jnp.bfloat16
    return (widen(total) + widen(values) * lax.expand_dims(widen(factor), [1])).astype(total.dtype)


def where(condition, a, b):
    return jnp.where(lax.expand_dims(condition, [1]), a, b)


def shuffle(values, lane, lanes=WARP):
    return _from_threads(values, (thread_index() & -lanes) + (lane & (lanes - 1)))


def shuffle_xor(values, bits):
    return _from_threads(values, thread_index() ^ bits)


def reduce_max(counts):
    return counts.max()


def anywhere(condition):
    return reduce_max(condition.astype("int32"))


def _from_threads(numbers, threads):
    if numbers.ndim == 2:
        return pack([_from_threads(each, threads) for each in unpack(numbers)])
    axes = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(numbers, lax.expand_dims(threads, [1]), axes, (1,), mode="promise_in_bounds")
