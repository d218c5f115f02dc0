import gc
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
from jaxdeform._runtime.launch import Launch
from jaxdeform._runtime.op import Kernels
from tests.support import interpreter, routes
from tests.support.harness import ON_GPU

gc.set_threshold(50_000)  # tracing makes objects so fast that Python would collect all the time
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
    parser.addoption("--capability", help="run the kernels' tests as another card, such as 7.5")
    parser.addoption("--card", default="H100", help="what tests/compile compiles for")


def pytest_configure(config):
    routes.POSING_AS[:] = filter(None, [config.option.capability])


def pytest_collection_modifyitems(config, items):
    """Another card's routes change nothing in a test that runs no kernel, nor in conformance."""
    if config.option.capability:
        config.hook.pytest_deselected(items=[item for item in items if not _runs_kernels(item)])
        items[:] = filter(_runs_kernels, items)


def pytest_collection_finish():
    gc.freeze()  # or each search for garbage, or for a leaked tracer, would walk all the imports


def _runs_kernels(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    asks = "kernels" in item.fixturenames or parameters.get("implementation") == "pallas"
    return asks and item.path.parent.name != "conformance"


@pytest.fixture
def device():
    return routes.card_under_test()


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


@pytest.fixture
def batches(monkeypatch, retrace):
    """The sizes of the batches that kernels have been chosen for: those of a batch's chunks."""

    def noting(launch, arrays, device, config=Launch.config):
        sizes.add(arrays[0].shape[0])
        return config(launch, arrays, device)

    sizes = set()
    monkeypatch.setattr(Launch, "config", noting)
    return sizes
