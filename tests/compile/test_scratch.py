"""The scratch and the kernels of the XLA path on a GPU."""

import functools
import math
import re

import jax
import pytest

import jaxdeform as jd
from tests.compile.cards import on_card
from tests.support.scratch import CALLS, box_head, scratch_and_arrays


@pytest.mark.parametrize("name", CALLS)
def test_scratch_grows_only_with_the_inputs_and_outputs(name):
    (usual, arrays), (tenfold, more_arrays) = (
        scratch_and_arrays(name, times, "xla", functools.partial(on_card, "A100"))
        for times in (1, 10)
    )
    assert usual < 1.5e9
    assert tenfold - usual < 2 * (more_arrays - arrays)


def test_a_step_of_roi_align_is_a_few_kernels_that_add_in_place():
    programs, output = box_head("float32", "xla", functools.partial(on_card, "A100"))
    halvings = math.prod(output.shape[1:-1]).bit_length()
    for program, loops in zip(programs, (4, 8), strict=True):
        assert program.memory_analysis().temp_size_in_bytes < 2 * 4 * output.size
        text = program.as_text()
        bodies = re.findall(r" while\(.*body=(%[\w.]+)", text)
        assert len(bodies) == loops  # one for each level and pass, with no other inside it
        for name in bodies:
            body = text.split(f"\n{name} ")[1].split("\n}")[0]
            kernels = re.findall(r"%(\S+) = (.*?) (?:fusion|copy)\(", body)
            (with_channels,) = [kernel for kernel, result in kernels if ",256]" in result]
            assert "scatter" in with_channels
            assert len(kernels) < halvings + 15  # JAX 0.12 gives each halving of the search its own


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_normalize_is_one_kernel_with_its_neighbours(dtype):
    x = on_card("A100", jax.ShapeDtypeStruct((4096, 256), dtype))
    text = jax.jit(lambda x: jd.normalize(jax.nn.relu(x)) ** 2).lower(x).compile().as_text()
    assert text.split("ENTRY")[1].count(" fusion(") == 1
