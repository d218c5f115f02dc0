"""Which kernels `grid_sample` gets."""

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import Config, gather
from jaxdeform._sampling.image_gradient import config as image_gradient
from jaxdeform._sampling.layouts import Columns
from jaxdeform._sampling.positions import GridSampler
from jaxdeform._sampling.samples import Points


def select(sampler: GridSampler, x: Spec, points: Points, device: Device) -> Config:
    """A query is one sample, so there is nothing to sum, and the output is its columns."""
    layout = Columns(x.shape[-1])
    return Config(
        gather(x, layout),
        image_gradient.select(sampler, x, points, layout, device),
    )
