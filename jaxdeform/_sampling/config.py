"""The tile sizes of the kernels that several sampling ops run, for their `select` to call."""

import dataclasses

from jaxdeform._mosaic.memory import vector_width
from jaxdeform._mosaic.ptx import VECTOR_BYTES
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._runtime.device import THREADS_TO_FILL
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.gather import Gather
from jaxdeform._sampling.layouts import Layout, Sums
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._sampling.scatter.kernels import Scatter
from jaxdeform._sampling.weighted_sum import WeightedSum
from jaxdeform._shapes.indexing import cdiv

# Two samples are eight loads in 2-D. More cost registers, and so the warps that hide the wait.
_SAMPLES_IN_FLIGHT = 2
# With 16 to 128 queries a block, four rows of them make a patch that is about square.
_PATCH_HEIGHT = 4
# For kernels so short that starting their blocks would otherwise limit them.
SHORT_KERNEL_WARPGROUPS = 4


@dataclasses.dataclass(frozen=True)
class Config:
    samples: Gather | WeightedSum  # the forward pass, and the gradients to the points
    scatter: Scatter


def gather(sampler: Sampler, x: Spec, points: Points, layout: Layout) -> Gather:
    subwarp = row_subwarp(x, layout)
    in_flight = 1 if sampler.span > 2 else _SAMPLES_IN_FLIGHT
    # Lanes with no sample still go through a stencil's arithmetic, which costs about as much as a
    # sample's slab. So a subwarp keeps at least a slab for each of its lanes.
    fewest, owners = max(in_flight, cdiv(subwarp.lanes, subwarp.slabs)), subwarp.lanes
    while owners // 2 >= fewest and points.count * subwarp.lanes < THREADS_TO_FILL * owners:
        owners //= 2
    return Gather(subwarp, in_flight, owners)


def weighted_sum(sampler: Sampler, x: Spec, points: Points) -> WeightedSum:
    subwarp = row_subwarp(x, Sums(x.shape[-1]))
    # Neighbouring windows overlap, so a block takes a patch. Nothing says where other queries lie.
    query_grid = sampler.window.output if isinstance(sampler, WindowSampler) else points.shape[1:2]
    return WeightedSum(subwarp, query_grid, _PATCH_HEIGHT, _SAMPLES_IN_FLIGHT)


def row_subwarp(x: Spec, layout: Layout) -> Subwarp:
    """For rows of `x`, which is `(images, pixels, groups, depth)`."""
    contiguous = layout.contiguous(x.shape[-1])
    # A few channels, such as RGB, go to one lane even if they take several accesses.
    few = contiguous * x.dtype.itemsize <= VECTOR_BYTES
    return Subwarp.covering(x.shape[-1], contiguous if few else vector_width(x.dtype, contiguous))
