"""The tile sizes of the route by bitsets."""

import math

from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.image_gradient.by_bitsets.kernels import CORNER_LANES, MAX_EDGE, ByBitsets
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Shape

# A tile's samples are added one by one, so a dense level gets tiles with about this many.
_SAMPLES_A_TILE = 320
# On a level, for one head: a lane holds five words of their bitset, and more would spill.
_MOST_MARKED = 5 * 32 * 32


def select(sampler: Sampler, x: Spec, points: Points) -> ByBitsets | None:
    """None if the route cannot take the call."""
    depth, queries = x.shape[-1], points.shape[1]
    if not isinstance(sampler, LevelSampler) or sampler.span != 2:
        return None
    # The narrowest vector with which a corner's lanes cover a row: its float32 sums take 16 bytes.
    width = math.gcd(depth, 4 if depth > 2 * CORNER_LANES else 2)
    if depth > width * CORNER_LANES or queries * max(sampler.points) > _MOST_MARKED:
        return None
    edges = map(_tile_edge, sampler.levels, [queries * count for count in sampler.points])
    return ByBitsets(Subwarp(width, depth // width, CORNER_LANES), tuple(edges))


def _tile_edge(size: Shape, samples: int) -> int:
    """A tile gets the samples of `(edge + 1) ** 2` cells, and holds at least one of each corner."""
    edge = MAX_EDGE
    while edge > 2 and (edge + 1) ** 2 * samples > _SAMPLES_A_TILE * math.prod(size):
        edge //= 2
    return edge
