"""The examples in the docs, the docstrings and the demo run as written."""

import doctest
import pathlib
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxdeform as jd
from examples import sequences
from tests.support.harness import ON_GPU

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]
OPTIONAL = {"points.plot": "matplotlib", "import equinox": "equinox", "import keras": "keras"}
MODULES = jd, jd.ndimage, jd.linen, jd.nnx, jd.convert, jd.training, jd.points
PUBLIC = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, monkeypatch):
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
    monkeypatch.setenv("KERAS_BACKEND", "jax")  # which Keras reads when it is imported
    for use, package in OPTIONAL.items():
        if use in code:
            pytest.importorskip(package)
    exec(code, {})


def test_the_index_and_the_site_list_every_page():
    index, site = (ROOT / "docs" / "index.md").read_text(), (ROOT / "mkdocs.yml").read_text()
    pages = [page.name for page in ROOT.glob("docs/*.md") if page.name != "index.md"]
    assert [page for page in pages if f"({page})" not in index or f"docs/{page}" not in site] == []


@pytest.mark.parametrize("public", PUBLIC.values(), ids=PUBLIC)
def test_docstring(public):
    if public is jd.points.plot:
        pytest.importorskip("matplotlib")
    names = {"jax": jax, "jnp": jnp, "jd": jd, "nn": nn, "nnx": nnx, "optax": optax}
    test = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed


@pytest.mark.thorough
def test_the_demo_learns_and_draws(tmp_path):
    for package in ("matplotlib", "optax", "sklearn"):
        pytest.importorskip(package)
    picture = tmp_path / "points.png"
    command = [sys.executable, "-m", "examples.digits", "--steps", "60", "--picture", picture]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert f"deformable: {'Pallas kernels' if ON_GPU else 'XLA'} on" in output
    assert float(re.search(r"deformable: ([\d.]+)%", output)[1]) > 25
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_sequence_model_learns_and_keeps_documents_apart(capsys):
    sequences.main(["--steps", "50"])
    output = capsys.readouterr().out
    assert float(re.search(r"([\d.]+)% of", output)[1]) > 90
    assert float(re.search(r"differ by (\S+)", output)[1]) < (1e-1 if ON_GPU else 1e-4)


def test_the_first_example_needs_no_nnx():
    """A plain install may have a JAX beside which NNX cannot be imported."""
    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    without_nnx = f"import sys; sys.modules['flax.nnx'] = None\n{code}\nprint(y.shape)"
    done = subprocess.run([sys.executable, "-c", without_nnx], cwd=ROOT, capture_output=True)
    assert done.stdout.strip() == b"(2, 32, 32, 32)", done.stderr
