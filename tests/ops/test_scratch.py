"""The scratch of the XLA path's gradient on a CPU, at full size. Nothing is run."""

import pytest

from tests.support.harness import ON_GPU
from tests.support.scratch import CALLS, box_head, scratch_and_arrays

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(ON_GPU, reason="compiles for the CPU")]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_scratch_grows_only_with_the_inputs_and_outputs(name, implementation):
    (usual, arrays), (tenfold, more_arrays) = (
        scratch_and_arrays(name, times, implementation) for times in (1, 10)
    )
    assert usual < 1e9
    assert tenfold - usual < 2 * (more_arrays - arrays)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_roi_align_copies_no_map_and_has_one_sum_for_all_levels(implementation):
    programs, output = box_head("float32", implementation)
    for program in programs:
        assert program.memory_analysis().temp_size_in_bytes < 2 * 4 * output.size
