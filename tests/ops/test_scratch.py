"""The scratch of the XLA path's gradient on a CPU, at full size. Nothing is run."""

import jax
import jax.numpy as jnp
import pytest

import jaxdeform as jd
from tests.support.harness import ON_GPU
from tests.support.scratch import CALLS, box_head, scratch_and_arrays

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(ON_GPU, reason="compiles for the CPU")]


# Both run the same definition. They differ in what the runtime saves, which is alike for all ops.
@pytest.mark.parametrize(
    ("name", "implementation"), [*((name, None) for name in CALLS), ("deform_conv", "xla")]
)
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


@pytest.mark.parametrize(
    "op",
    [
        lambda x, **options: jd.depthwise_conv(x, x[0, :3, :3, None], **options),
        lambda x, **options: jd.block_expand(x, (3, 3), **options),
    ],
    ids=["depthwise_conv", "block_expand"],
)
def test_taps_that_miss_the_image_cost_nothing(op):
    def scratch(**options):
        both = jax.jit(jax.grad(lambda x: jnp.sin(op(x, **options)).sum()))
        x = jax.ShapeDtypeStruct((4, 256, 256, 32), jnp.float32)
        return both.lower(x).compile().memory_analysis().temp_size_in_bytes

    usual = scratch(padding="SAME")
    assert scratch(padding="SAME", kernel_dilation=2000) < 2 * usual
    assert scratch(padding=4000, kernel_dilation=2000, strides=2000) < 2 * usual


def scratch_of_pasting(**options):
    """As a multiple of the result."""
    masks, grids = (jax.ShapeDtypeStruct(s, "f4") for s in [(100, 28, 28, 1), (100, 800, 1344, 2)])
    paste = jax.jit(lambda masks, grids: jd.grid_sample(masks, grids, **options))
    memory = paste.lower(masks, grids).compile().memory_analysis()
    return memory.temp_size_in_bytes / memory.output_size_in_bytes


@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"padding_mode": "border"}])
def test_pasting_masks_takes_less_scratch_than_its_result(options):
    assert scratch_of_pasting(**options) < 1


def test_bicubic_pasting_takes_one_copy_of_its_result_and_a_chunk():
    assert scratch_of_pasting(mode="bicubic") < 1.1


def test_map_coordinates_copies_no_coordinates():
    x, coordinates = (jax.ShapeDtypeStruct(s, "f4") for s in [(700, 900), (2, 700, 900)])
    read = jax.jit(lambda x, c: jd.ndimage.map_coordinates(x, c, order=1, mode="mirror"))
    memory = read.lower(x, coordinates).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes
