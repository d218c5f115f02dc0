"""The scratch of the XLA path's gradient on a card that has no kernels."""

import functools

import pytest

from tests.compile.cards import on_card
from tests.scratch import CALLS, scratch_and_arrays


@pytest.mark.parametrize("name", CALLS)
def test_scratch_grows_only_with_the_inputs_and_outputs(name):
    (usual, arrays), (tenfold, more_arrays) = (
        scratch_and_arrays(name, times, "xla", functools.partial(on_card, "T4"))
        for times in (1, 10)
    )
    assert usual < 1.5e9
    assert tenfold - usual < 2 * (more_arrays - arrays)
