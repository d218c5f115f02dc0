"""Which route the gradient to the image takes, for every op."""

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import choose
from jaxdeform._sampling.config import are_sparse
from jaxdeform._sampling.image_gradient import ImageGradient
from jaxdeform._sampling.image_gradient.by_bins import config as bins
from jaxdeform._sampling.image_gradient.by_bitsets import config as bitsets
from jaxdeform._sampling.image_gradient.by_sorting import config as sorting
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points

# If all of a level's samples fall in one tile, one warp adds them alone. That stays under four
# times the usual time for this many, and one more for every `_SAMPLES_A_CROWDED_ONE` of the launch.
_CROWD, _SAMPLES_A_CROWDED_ONE = 768, 128
# A group of an image has at least one block to itself, most of which would idle on fewer samples.
_FEWEST_BINNED = 256
# With more channels in a group, moving their rows is most of the work on either route.
_DEEPEST_BINNED = 32


def select(
    sampler: Sampler, x: Spec, points: Points, layout: Layout, device: Device
) -> ImageGradient:
    """For an `(images, pixels, groups, depth)` image, whose samples' cotangent is in `layout`."""
    _, queries, _, taps = points.shape

    # No one size of tile suits a pyramid.
    by_bins = bins.select(sampler, x, points, layout, device) if len(sampler.levels) == 1 else None
    # On the other routes a pixel visits the cells around it, of which there would be 16 or 64.
    if sampler.span > 2:
        return choose(device, (by_bins, True))

    # Under a decoder's few queries, a sort would be half of the work.
    crowd = queries * max(sampler.points) if isinstance(sampler, LevelSampler) else points.count
    few = are_sparse(sampler, points) and crowd <= _CROWD + points.count // _SAMPLES_A_CROWDED_ONE

    # Bins order a sample for a fraction of the cost, but again for each slab of its channels.
    # Where samples are sparse, the seams outweigh them.
    by_sorting = sorting.select(sampler, x, points, layout, device)
    bins_pay = (
        by_bins is not None
        and x.shape[-1] <= _DEEPEST_BINNED
        and queries * taps >= _FEWEST_BINNED
        and by_bins.subwarp.slabs == 1
        and bins.scratch_bytes(by_bins, x, points)
        <= sorting.scratch_bytes(by_sorting, sampler, x, points)
    )
    by_bitsets = bitsets.select(sampler, x, points)
    return choose(device, (by_bitsets, few), (by_bins, bins_pay), (by_sorting, True))
