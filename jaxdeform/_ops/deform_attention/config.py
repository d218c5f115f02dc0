"""Which kernels `deform_attention` gets."""

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import Config, weighted_sum
from jaxdeform._sampling.image_gradient import config as image_gradient
from jaxdeform._sampling.layouts import Sums
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.samples import Points


def select(sampler: LevelSampler, x: Spec, points: Points, device: Device) -> Config:
    """Nothing says where queries lie, so a block takes them in the order given."""
    layout = Sums(x.shape[-1])
    return Config(
        weighted_sum(sampler, x, points, query_grid=points.shape[1:2]),
        image_gradient.select(sampler, x, points, layout, device),
    )
