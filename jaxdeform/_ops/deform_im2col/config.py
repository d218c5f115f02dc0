"""Which kernels `deform_im2col` gets."""

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import Config, gather
from jaxdeform._sampling.image_gradient import config as image_gradient
from jaxdeform._sampling.layouts import Columns
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points


def select(sampler: WindowSampler, x: Spec, points: Points, device: Device) -> Config:
    """Every sample is written, with the groups of a tap side by side."""
    layout = Columns(x.shape[-2] * x.shape[-1])
    return Config(
        gather(sampler, x, points, layout),
        image_gradient.select(sampler, x, points, layout, device),
    )
