"""The card that a program is compiled for picks its kernels, though the default device is a CPU."""

import functools
import warnings

import jax
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform._runtime import lowering
from tests.compile.cards import gpus, on_card
from tests.conformance import every_op, gradients, with_kernels
from tests.conformance.test_sharding import sharded


@every_op
def test_an_old_card_takes_xla(example):
    arrays = on_card("V100", example.arrays((2,)))
    with pytest.raises(ValueError, match=r"compute capability 7\.5, .* not 7\.0"):
        jax.jit(with_kernels(example)).lower(arrays)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        assert "mosaic_gpu" not in jax.jit(gradients(example)).lower(arrays).as_text()


def test_a_second_kind_of_card_takes_xla_with_a_warning(card, monkeypatch):
    def lower(name, implementation=None):
        function = functools.partial(jd.depthwise_conv, implementation=implementation)
        return jax.jit(function).lower(
            *on_card(name, [np.ones((5, 2), "f4"), np.ones((3, 1, 2), "f4")])
        )

    other = "L4" if card == "T4" else "T4"
    monkeypatch.setattr(lowering, "_assembled_for", [])
    lowering._warn_once.cache_clear()
    assert "mosaic_gpu" in lower(card).as_text()
    with pytest.warns(RuntimeWarning, match=f"using XLA.* NVIDIA {card} and NVIDIA {other}"):
        assert "mosaic_gpu" not in lower(other).as_text()
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        lower(other, "pallas")
    assert "mosaic_gpu" in lower(card, "pallas").as_text()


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
