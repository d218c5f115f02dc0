"""The tile sizes of `upsample_nearest`'s kernels, which are the same on every card."""

from jaxdeform._mosaic.memory import vector_width
from jaxdeform._ops.upsample_nearest.kernels import Config
from jaxdeform._runtime.op import Implementation, Spec

# Between other ops XLA wins, by fusing with them and never writing the large image.
DEFAULT: Implementation = "xla"


def select(x: Spec) -> Config:
    # The usual box is 2x2, which then needs no loop.
    return Config(vector_width(x.dtype, x.shape[-1]), pixels_in_flight=4)
