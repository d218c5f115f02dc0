"""What `mma` means, for `lockstep`."""

import jax
import numpy as np
from jax.core import ShapedArray

from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from tests.support.interpreter import shared
from tests.support.interpreter.evaluate import access_p


def load(ref, index, count, transposed=False):
    def function(memory, active, index):
        where = (np.arange(WARPGROUP) % WARP < 8 * count)[:, None] & active
        array, place, where = shared._access(memory, ref, index, where, "read")
        rows = np.zeros((*where.shape, ref.shape[1]), ref.dtype)
        rows[where] = array[place]
        matrices = rows.reshape(-1, 4, 8, len(active), ref.shape[1]).transpose(1, 3, 0, 2, 4)[
            :count
        ]
        return [_to_fragment(m.swapaxes(2, 3) if transposed else m) for m in matrices]

    types = (ShapedArray((WARPGROUP, ref.shape[1] // 4), ref.dtype),) * count
    return access_p.bind(index, function=function, types=types)


def store(ref, index, fragment):
    def function(memory, active, index, fragment):
        where = np.broadcast_to(active, (WARPGROUP, len(active)))
        array, place, where = shared._access(memory, ref, index, where, "write")
        pairs = 4 * place + where.nonzero()[0] % 4
        assert len(np.unique(pairs)) == len(pairs), "A race: two threads write one element."
        values = np.broadcast_to(fragment.swapaxes(1, 2), (*where.shape, 2))
        array.reshape(-1, 2)[pairs] = values[where]
        return []

    access_p.bind(index, fragment.astype(ref.dtype), function=function, types=())


def multiply(sums, a, b):
    def function(memory, active, *fragments):
        upper, lower, *factors = (_to_matrices(f).astype(np.float32) for f in fragments)
        if b[0].dtype == np.float32:  # which is cut down to tf32
            factors = [(f.view(np.int32) & -(2**13)).view(np.float32) for f in factors]
        results = [upper, lower]
        for k, right in enumerate(factors[len(a) :]):
            results = [results[i] + factors[2 * k + i] @ right.swapaxes(2, 3) for i in (0, 1)]
        return list(map(_to_fragment, results))

    return access_p.bind(*sums, *a, *b, function=function, types=tuple(map(jax.typeof, sums)))


def transpose(values):
    def function(memory, active, values):
        matrices = (_to_matrices(pair).swapaxes(2, 3) for pair in _pairs(values))
        return [np.concatenate(list(map(_to_fragment, matrices)), 1)]

    return access_p.bind(values, function=function, types=(jax.typeof(values),))[0]


def multiply_vectors(sums, a, b):
    def function(memory, active, *vectors):
        matrices = [[_to_matrices(p).astype(np.float32) for p in _pairs(v)] for v in vectors]
        results, left, right = matrices[:2], matrices[2], matrices[3:]
        for i, k, n in np.ndindex(2, len(right), len(right[0])):
            results[i][n] = results[i][n] + left[2 * k + i] @ right[k][n].swapaxes(2, 3)
        return [np.concatenate(list(map(_to_fragment, each)), 1) for each in results]

    return access_p.bind(*sums, a, *b, function=function, types=tuple(map(jax.typeof, sums)))


def _pairs(vectors):
    return np.split(vectors, vectors.shape[1] // 2, 1)


def _to_matrices(fragment):
    """`(warpgroups, warps, 8, 4 * width)`, from `(128, width, warpgroups)`."""
    return np.moveaxis(fragment.reshape(4, 8, -1, fragment.shape[-1]), -1, 0)


def _to_fragment(matrices):
    return np.moveaxis(matrices, 0, -1).reshape(WARPGROUP, -1, len(matrices))
