"""What `tma` and `wgmma` mean, for `lockstep`. A copy or a product is done as soon as it starts."""

import numpy as np

from jaxdeform._mosaic import tiles
from jaxdeform._mosaic.products import Mma
from jaxdeform._mosaic.tiles import Tile
from tests.support.interpreter import shared
from tests.support.interpreter.evaluate import access_p


def multiply(sums, a, b, transposed=False):
    return (Mma().multiply_transposed if transposed else Mma().multiply)(sums, a, b)


def finish(sums=()):
    return list(sums)


def fence():
    pass


def copy(source, row, vector, refs, k, barriers):
    (ref, matrices), width = refs, tiles.width(source.dtype)
    rows, vectors = np.indices((matrices.shape[1], matrices.shape[2] // width))
    places = Tile(ref, 0, *rows.shape).index(rows, vectors)

    def function(memory, active, *numbers):
        array = shared.allocate(memory, ref, len(active))
        matrix = memory[source].reshape(source.shape[0], -1, width)
        for warpgroup in active.nonzero()[0]:
            row, vector, k = (np.broadcast_to(n, active.shape)[warpgroup] for n in numbers)
            assert row >= 0 and row % tiles.ATOM == 0
            here = warpgroup // ref.sharers * ref.shape[0] + k * rows.size + places
            array[here] = matrix[row + rows, vector + vectors]
            memory[ref, "read"][:, here] = memory[ref, "write"][:, here] = -1
        return []

    access_p.bind(np.int32(0) + row, np.int32(0) + vector, k, function=function, types=())
    arrive(barriers, k)


def arrive(barriers, k):
    _count(barriers, k, "arrivals")


def wait(barriers, k):
    _count(barriers, k, "waits")


def _count(barriers, k, kind):
    def function(memory, active, k):
        shape = len(active), *barriers.shape
        counts = memory.setdefault(
            barriers, {n: np.zeros(shape, int) for n in ("arrivals", "waits")}
        )
        (warpgroups,), k = active.nonzero(), np.broadcast_to(k, active.shape)[active]
        blocks = warpgroups // barriers.sharers
        np.add.at(counts[kind], (warpgroups if kind == "waits" else blocks, k), 1)
        if kind == "waits":
            expected = counts["waits"][warpgroups, k] * barriers.arrivals
            assert (counts["arrivals"][blocks, k] == expected).all(), "A barrier is out of phase."
        return []

    access_p.bind(k, function=function, types=())
