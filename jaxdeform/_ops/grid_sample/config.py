"""Which kernels `grid_sample` and `warp` get."""

from jaxdeform._ops.grid_sample.positions import GridSampler
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import Config, gather
from jaxdeform._sampling.image_gradient import config as image_gradient
from jaxdeform._sampling.layouts import Columns
from jaxdeform._sampling.samples import Points


def select(sampler: GridSampler, x: Spec, points: Points, device: Device) -> Config:
    """A query is one sample, so there is nothing to sum, and the output is its columns."""
    layout, unfolded = Columns(x.shape[-1]), sampler.unfolded()
    padded = Spec((x.shape[0], unfolded.pixels, *x.shape[2:]), x.dtype)
    return Config(
        gather(sampler, x, points, layout),
        image_gradient.select(unfolded, padded, points, layout, device),
    )
