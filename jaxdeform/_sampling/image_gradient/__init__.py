"""The gradient to a sampled image, for every op: three routes, between which `config` picks.

None adds floats with atomics, so each gives the same bits on every run.
"""

from jax import Array

from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.image_gradient.by_bins.kernels import ByBins, sum_by_bins
from jaxdeform._sampling.image_gradient.by_bitsets.kernels import ByBitsets, sum_by_bitsets
from jaxdeform._sampling.image_gradient.by_sorting.kernels import BySorting, sum_by_sorting
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points

ImageGradient = ByBins | ByBitsets | BySorting


def image_gradient(
    config: ImageGradient,
    sampler: Sampler,
    like: Spec,
    points: Points,
    layout: Layout,
    cotangent: Array,
) -> Array:
    """An `(images, pixels, groups, depth)` array `like` this, from the samples' cotangent."""
    match config:
        case ByBins():
            return sum_by_bins(config, sampler, like, points, layout, cotangent)
        case ByBitsets():
            assert isinstance(sampler, LevelSampler)
            return sum_by_bitsets(config, sampler, like, points, cotangent)
        case BySorting():
            return sum_by_sorting(config, sampler, like, points, layout, cotangent)
