"""The scratch of the XLA path's gradient on a CPU, at full size. Nothing is run."""

import pytest

from tests.harness import ON_GPU
from tests.scratch import CALLS, scratch_and_arrays

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(ON_GPU, reason="compiles for the CPU")]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_scratch_grows_only_with_the_inputs_and_outputs(name, implementation):
    (usual, arrays), (tenfold, more_arrays) = (
        scratch_and_arrays(name, times, implementation) for times in (1, 10)
    )
    assert usual < 1e9
    assert tenfold - usual < 2 * (more_arrays - arrays)
