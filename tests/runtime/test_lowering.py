"""Every kernel lowers to Mosaic on this JAX. `tests/compile` takes all programs to machine code."""

import pytest

from jaxdeform._runtime.device import default_device
from tests.support.programs import EVERY_KERNEL, PROGRAMS
from tests.support.routes import kernel_names


@pytest.mark.parametrize("name", sorted(EVERY_KERNEL))
def test_both_passes_lower_to_mosaic_kernels(name):
    text = PROGRAMS[name].lowered().as_text()
    assert set(kernel_names(text)) == PROGRAMS[name].route_on(default_device())
