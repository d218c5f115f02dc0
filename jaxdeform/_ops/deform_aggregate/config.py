"""Which kernels `deform_aggregate` gets."""

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import Config, weighted_sum
from jaxdeform._sampling.image_gradient import config as image_gradient
from jaxdeform._sampling.layouts import Sums
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points


def select(sampler: WindowSampler, x: Spec, points: Points, device: Device) -> Config:
    """Queries are the output's pixels, so a block takes a patch, whose windows overlap."""
    layout = Sums(x.shape[-1])
    return Config(
        weighted_sum(sampler, x, points, query_grid=sampler.window.output),
        image_gradient.select(sampler, x, points, layout, device),
    )
