"""Where the layers of a model sample: collected from a forward pass, and drawn."""

from jaxdeform.points._collect import collect
from jaxdeform.points._locate import SamplingPoints
from jaxdeform.points._plot import plot

__all__ = ["SamplingPoints", "collect", "plot"]
