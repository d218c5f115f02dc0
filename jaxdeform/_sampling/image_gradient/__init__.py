"""The gradient to a sampled image, for every op: three routes, between which `config` picks."""

from jax import Array

from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.image_gradient.by_atomics import ByAtomics, sum_by_atomics
from jaxdeform._sampling.image_gradient.by_sorting import BySorting, sum_by_sorting
from jaxdeform._sampling.image_gradient.by_tiles import ByTiles, sum_by_tiles
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points

ImageGradient = BySorting | ByTiles | ByAtomics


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
        case BySorting():
            return sum_by_sorting(config, sampler, like, points, layout, cotangent)
        case ByTiles():
            assert isinstance(sampler, LevelSampler)
            return sum_by_tiles(config, sampler, like, points, cotangent)
        case ByAtomics():
            return sum_by_atomics(config, sampler, like, points, layout, cotangent)
