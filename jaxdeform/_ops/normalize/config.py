"""How `normalize`'s kernels cut up a row, which is the same on every card."""

import dataclasses
import math

from jax.experimental import pallas as pl

from jaxdeform._mosaic.memory import vector_width
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._mosaic.subwarp import CACHE_LINE_LANES, Subwarp
from jaxdeform._ops.normalize.kernels import Rows
from jaxdeform._runtime.op import Implementation, Spec
from jaxdeform._shapes.indexing import cdiv

# Alone the kernels are level with XLA, and between other ops XLA wins by fusing with them.
DEFAULT: Implementation = "xla"

# The vectors that a thread's registers hold, over all arrays: 4,096 16-bit numbers for a warp.
_MOST_VECTORS = 16
# A few vectors a thread keep enough loads in flight.
_USUAL_VECTORS = 4


@dataclasses.dataclass(frozen=True)
class Config:
    forward: Rows
    backward: Rows


def select(x: Spec) -> Config:
    """For `(rows, ...)`. The backward pass holds a row of the cotangent beside that of `x`."""
    return Config(_rows(x, arrays=1), _rows(x, arrays=2))


def _rows(x: Spec, arrays: int) -> Rows:
    length = math.prod(x.shape[1:])
    width = vector_width(x.dtype, length)
    vectors = length // width
    fits = vectors * arrays <= WARP * _MOST_VECTORS
    segments = 1 if fits else cdiv(vectors, WARP * _USUAL_VECTORS)
    lanes = min(max(pl.next_power_of_2(cdiv(vectors, _USUAL_VECTORS)), CACHE_LINE_LANES), WARP)
    return Rows(Subwarp.covering(cdiv(vectors, segments) * width, width, lanes), segments)
