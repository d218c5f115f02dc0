"""The notebooks' first cell installs the package outside a checkout, as it must in Colab."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import venv

import jax
import pytest

import jaxdeform as jd
from jaxdeform._mosaic import compat
from jaxdeform._runtime import lowering
from jaxdeform._runtime.device import T4, V100, Device
from notebooks.refresh import HERE

CELL = re.sub(r"(?m)^REPOSITORY = .*", 'REPOSITORY = ""', (HERE / "first_cell.py").read_text())
WHEEL = "jaxdeform-1.0-py3-none-any.whl"


@pytest.fixture
def content(tmp_path, monkeypatch):
    """The folder in which the cell runs, and that receives uploads."""
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "content"


def definitions():
    names = {}
    exec(CELL[: CELL.index("\nSOURCE = ")], names)
    return names


def test_it_asks_for_a_url_or_an_upload(content):
    with pytest.raises(RuntimeError, match=r"Set REPOSITORY.* Or upload"):
        exec(CELL, {})


@pytest.mark.parametrize(("kind", "top"), [("zip", "jaxdeform-main"), ("gztar", ".")])
def test_an_archive_is_unpacked(kind, top, content, tmp_path):
    (tmp_path / "tree" / top).mkdir(parents=True)
    shutil.make_archive("jaxdeform", kind, tmp_path / "tree")
    with pytest.raises(RuntimeError, match="not an archive of the project"):
        definitions()["fetch"]()
    (tmp_path / "tree" / top / "pyproject.toml").write_text("ours")
    shutil.make_archive("jaxdeform", kind, tmp_path / "tree")
    assert (definitions()["fetch"]() / "pyproject.toml").read_text() == "ours"


def test_the_newest_upload_counts_under_a_name_that_pip_takes(content):
    (content / WHEEL).write_text("old")
    os.utime(content / WHEEL, (0, 0))
    (content / WHEEL.replace(".whl", " (1).whl")).write_text("new")
    wheel = definitions()["fetch"]()
    assert (wheel.name, wheel.read_text()) == (WHEEL, "new")


def test_a_failure_of_pip_is_shown_and_not_retried(content, monkeypatch):
    def fail(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, 1, "", "No space left on device")

    commands = []
    monkeypatch.setattr(subprocess, "run", fail)
    with pytest.raises(RuntimeError, match="No space left"):
        definitions()["install"](WHEEL, {})
    assert len(commands) == 1


@pytest.mark.parametrize(
    ("backend", "driver", "card", "remedy"),
    [
        ("cpu", False, None, "no NVIDIA GPU. In Colab: Runtime"),
        ("cpu", True, None, "JAX does not use it.*pip install"),
        ("gpu", True, V100, r"^The kernels cannot run: they need a card .* not 7\.0"),
        ("gpu", True, T4, r"^The kernels cannot run: .* 7\.5 they need JAX 0\.11.* Upgrade JAX"),
    ],
)
def test_it_says_why_xla_is_running(backend, driver, card, remedy, monkeypatch, retrace):
    names = {"jax": jax, "jnp": jax.numpy, "jd": jd, "shutil": shutil}
    exec(CELL[CELL.index("def why_xla") : CELL.index("\nWHY_XLA = ")], names)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(shutil, "which", lambda _: driver)
    monkeypatch.setattr(lowering, "has_kernels", lambda _: True)
    monkeypatch.setattr(Device, "of", lambda _: card)
    monkeypatch.setattr(compat, "OLDEST_CAPABILITY", (9, 0))  # as on JAX 0.10
    assert re.search(remedy, names["why_xla"]())


# An environment like Colab's, whose kernel has imported NumPy before the first cell runs.
COLAB = """
numpy==2.1.3 scipy==1.16.3 scikit-learn==1.6.1 matplotlib==3.10.0 protobuf==5.29.5
jax==0.7.2 flax==0.11.2 optax==0.2.6 orbax-checkpoint==0.11.28
"""
USE = """
import importlib.metadata, matplotlib.pyplot, numpy, optax, sklearn.datasets
from flax import nnx
assert numpy.__version__ == importlib.metadata.version("numpy")
layer = jd.nnx.DeformConv(2, 2, (3,), rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
optimizer.update(layer, nnx.grad(lambda layer: layer(jnp.ones((4, 2))).sum())(layer))
print("NumPy", numpy.__version__)
"""


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """The environment, and a copy of the project. Skips without an index, except in CI."""
    pytest.importorskip("nbclient")
    folder = tmp_path_factory.mktemp("colab")
    venv.create(folder / "environment", with_pip=True, symlinks=True)
    pip = [folder / "environment/bin/python", "-m", "pip", "install", "--no-compile", "--retries=1"]
    result = subprocess.run([*pip, "ipykernel", *COLAB.split()], capture_output=True, text=True)
    if result.returncode and not os.environ.get("CI"):
        pytest.skip(f"cannot install Colab's packages: {result.stderr[-300:]}")
    assert result.returncode == 0, result.stderr
    shutil.copytree(HERE.parent / "jaxdeform", folder / "project" / "jaxdeform")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(HERE.parent / name, folder / "project")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def python(colab, tmp_path, monkeypatch):
    """The interpreter of a copy of that environment, which sees no GPU and no checkout."""
    shutil.copytree(colab / "environment", tmp_path / "environment", symlinks=True)
    monkeypatch.setenv("PATH", str(tmp_path / "environment/bin"))
    for name in ("PYTHONPATH", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    yield tmp_path / "environment/bin/python"
    shutil.rmtree(tmp_path / "environment")


@contextlib.contextmanager
def session(python):
    """Starts a kernel, and gives a function that runs a cell and returns its text or its error."""
    from jupyter_client import KernelManager

    def run(cell):
        messages = []
        client.execute_interactive(cell, output_hook=messages.append, timeout=500)
        return "".join(m["content"].get("text") or m["content"].get("evalue", "") for m in messages)

    manager = KernelManager()
    manager.kernel_spec.argv[0] = str(python)
    manager.start_kernel()
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.thorough
@pytest.mark.xdist_group("colab")
def test_the_numpy_in_memory_is_kept(colab, python, content):
    shutil.make_archive("jaxdeform", "zip", colab, "project")
    with session(python) as run:
        assert run("import google.protobuf, numpy; print(numpy.__version__)") == "2.1.3\n"
        assert "XLA is running" in run(CELL)
        assert "NumPy 2.1.3" in run(USE)


@pytest.mark.thorough
@pytest.mark.xdist_group("colab")
def test_a_package_in_memory_that_must_change_asks_for_a_restart(colab, python, content):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", colab / "project"]
    subprocess.run(build, check=True)
    with session(python) as run:
        assert run("import jax; print(jax.__version__)") == "0.7.2\n"
        for _ in range(2):
            assert re.search(r"another version of .*\bjax\b.* Restart the session", run(CELL))
    with session(python) as run:
        assert "XLA is running" in run(CELL)
        assert re.search(r"NumPy \d", run(USE))
