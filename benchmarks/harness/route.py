"""Which card's kernels the benchmark asks for."""

from typing import Any

from jaxdeform._runtime.device import default_device
from jaxdeform._runtime.op import Kernels


def kernels(capability: str | None) -> Any:
    """The `implementation` for this card's kernels, or for those of a capability such as "8.0"."""
    return Kernels(default_device().posing_as(capability)) if capability else "pallas"
