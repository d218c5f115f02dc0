"""Every route lowers to Mosaic on this version of JAX. `tests/compile` goes on to machine code."""

import pytest
from jax.experimental.mosaic.gpu import FragmentedArray

from jaxdeform._runtime.device import default_device
from tests.support.programs import PROGRAMS
from tests.support.routes import kernel_names

# Between them these have every kernel. The others differ in shapes and dtypes alone.
QUICK = {
    *("conv", "grid_sample", "attention", "grid_sample-nearest", "depthwise-7x7"),
    *("normalize-long", "upsample", "blocks-by-channel", "depthwise-odd-relu", "roi_align-float32"),
    *("depthwise-3x3", "depthwise-banded"),
    *("im2col-in-parts", "grid_sample-tiny"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n not in QUICK)) for n in PROGRAMS]
)
def test_both_passes_lower_to_mosaic_kernels(name, monkeypatch):
    def checked_select(condition, a, b, select=FragmentedArray.select):
        result = select(condition, a, b)
        assert result.is_signed == a.is_signed, "Mosaic lost the sign of a `jnp.where`."
        return result

    monkeypatch.setattr(FragmentedArray, "select", checked_select)
    text = PROGRAMS[name].traced().lower(lowering_platforms=("cuda",)).as_text()
    assert set(kernel_names(text)) == PROGRAMS[name].route_on(default_device())
