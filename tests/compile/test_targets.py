"""The card that a program is compiled for picks its kernels, though the default device is a CPU."""

import warnings

import jax
import pytest

from tests.compile.cards import gpus, on_card
from tests.conformance import every_op, gradients, with_kernels
from tests.conformance.test_sharding import sharded


@every_op
@pytest.mark.parametrize("old", ["V100", "T4"])
def test_an_old_card_takes_xla(example, old):
    arrays = on_card(old, example.arrays((2,)))
    with pytest.raises(ValueError, match=r"compute capability 8\.0, not 7\.[05]"):
        jax.jit(with_kernels(example)).lower(arrays)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        assert "mosaic" not in jax.jit(gradients(example)).lower(arrays).as_text()


@every_op
@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
def test_the_kernels_compile_for_a_mesh_of_other_cards(example, mode, card):
    function, shardings = sharded(example, mode, with_kernels(example), gpus(card, 4))
    arrays = {
        name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=shardings[name])
        for name, array in example.arrays((4,)).items()
    }
    text = jax.jit(function).lower(arrays).compile().as_text()
    assert "mosaic_gpu" in text and "all-gather" not in text
