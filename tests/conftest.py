import importlib.metadata
import os

# Workers share one GPU, and tests are too small to gain from autotuning.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# An interpreted kernel's callbacks block XLA's CPU threads, so a few cores' worth would deadlock.
os.environ.setdefault("PJRT_NPROC", "32")
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_gpu_autotune_level=0",
        "--xla_force_host_platform_device_count=4",
        # Halves the time to compile an interpreted kernel. Later versions have no such flag.
        "--xla_cpu_use_fusion_emitters=false"
        * importlib.metadata.version("jaxlib").startswith("0.10."),
        os.environ.get("XLA_FLAGS", ""),
    ]
)

import hypothesis
import jax
import pytest

from jaxdeform._runtime.device import default_device
from jaxdeform._runtime.op import Kernels
from tests.support import interpreter
from tests.support.harness import ON_GPU

jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")
if not ON_GPU:
    jax.config.update("jax_disable_most_optimizations", True)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10 if ON_GPU else 5,
    phases=[hypothesis.Phase.generate],  # shrinking would compile hundreds of programs
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--capability", help="take the route of another card, such as 8.0")
    parser.addoption("--card", default="H100", help="what tests/compile compiles for")


@pytest.fixture
def device(request):
    """The card whose routes the kernels take: the one at hand, or an H100 if there is none."""
    capability = request.config.option.capability
    return default_device().posing_as(capability) if capability else default_device()


@pytest.fixture
def kernels(device, monkeypatch):
    """The `implementation` for the kernels, which run for real on a GPU, and else interpreted."""
    if not ON_GPU:
        interpreter.install(monkeypatch)
    return "pallas" if device == default_device() else Kernels(device)


@pytest.fixture(params=["xla", "pallas"])
def implementation(request):
    return "xla" if request.param == "xla" else request.getfixturevalue("kernels")


@pytest.fixture
def retrace():
    """For a test that changes what a program would compile to."""
    jax.clear_caches()
    yield
    jax.clear_caches()
