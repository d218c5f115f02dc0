import pytest
from jax.experimental.mosaic.gpu import core

from jaxdeform._runtime import lowering
from tests.compile.cards import KILOBYTES, gpus


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    """One for a whole run: Mosaic assembles every kernel for the first card that it sees.

    It would take its bound on shared memory from JAX's first device, which here is a CPU.
    """
    name = request.config.option.card
    monkeypatch.setattr(core, "_SMEM_SIZE_BOUND", 1024 * KILOBYTES[name])
    monkeypatch.setattr(lowering, "_assembled_for", gpus(name)[:1])
    return name
