"""What is installed works outside the checkout, and importing it stays light."""

import ast
import importlib.metadata
import os
import runpy
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from jaxdeform.nnx._flax import advice
from tests.tooling.test_docs import ROOT

TRAIN = """
import pathlib, sys, jax, optax, jaxdeform as jd
from flax import nnx

package = pathlib.Path(jd.__file__).parent
assert package.parent == pathlib.Path(sys.argv[1]) and (package / "py.typed").exists()
assert jd.convert and jd.linen and jd.points

x = jax.random.normal(jax.random.key(0), (2, 8, 8, 4))
layer = jd.nnx.DeformConv(4, 4, (3, 3), rngs=nnx.Rngs(0))
slowed = optax.chain(optax.adam(0.03), jd.training.scale_offset_updates(0.1))
optimizer = nnx.Optimizer(layer, slowed, wrt=nnx.Param)

@nnx.jit
def step(layer, optimizer):
    loss, gradients = nnx.value_and_grad(lambda layer: ((layer(x) - x) ** 2).mean())(layer)
    optimizer.update(layer, gradients)
    return loss

losses = [step(layer, optimizer) for _ in range(40)]
assert losses[-1] < losses[0] / 10 and layer.offset.kernel[...].any()
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def pip(*arguments):
    """Builds with this environment's setuptools, and so needs no network."""
    versions = {d.name: d.version for d in importlib.metadata.distributions()}
    if "pip" not in versions or int(versions.get("setuptools", "0").split(".")[0]) < 77:
        pytest.skip("needs pip, and setuptools 77")
    run(sys.executable, "-m", "pip", *arguments, "--no-index", "--no-deps", "--no-build-isolation")


def wheel(source):
    pip("wheel", source, "--wheel-dir", source / "dist")
    return next(source.glob("dist/*.whl"))


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    for command in ("init", "add .", "-c user.name=test -c user.email=test commit -m test"):
        run("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.thorough
@pytest.mark.parametrize("publish", [wheel, git_url])
def test_an_install_trains_a_layer(publish, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "shared")
    shutil.copytree(ROOT, source, ignore=litter)
    pip("install", publish(source), "--target", site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["jaxdeform"]
    run(sys.executable, "-c", TRAIN, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})


IMPORTS = """
import sys, jaxdeform as jd
print(*sys.modules)

import flax.linen as nn, numpy as np
conv = nn.Conv(1, (1,), use_bias=False)
layer, variables = jd.training.make_deformable(conv, {"params": {"kernel": np.ones((1, 1, 1))}})
assert jd.convert and jd.linen and jd.points
print(*sys.modules)

jd.convert.to_nnx(layer, variables)
print(*sys.modules)
"""


def test_imports_load_only_what_they_need():
    lines = run(sys.executable, "-c", IMPORTS, cwd=ROOT).splitlines()
    bare, linen, everything = (set(line.split()) for line in lines)
    assert "jax" in bare and not bare & {"flax", "optax"}
    assert "jaxdeform.convert" in linen and "flax.nnx" not in linen
    assert "flax.nnx" in everything and not everything & {"torch", "matplotlib"}


def requirements(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"][extra] if extra else []
    return list(map(Requirement, project["dependencies"] + optional))


def allows(extra, python, **versions):
    return all(
        versions[r.name] in r.specifier
        for r in requirements(extra)
        if r.name in versions and (not r.marker or r.marker.evaluate({"python_version": python}))
    )


def test_only_those_who_ask_for_nnx_are_kept_to_pairs_where_it_imports():
    assert allows(None, "3.13", jax="0.12.2", flax="0.12.12")
    for extra in ("nnx", "test", "demo", "notebooks"):
        assert not allows(extra, "3.13", jax="0.12.2", flax="0.12.12")
        assert allows(extra, "3.13", jax="0.12.1", flax="0.12.12")
        assert allows(extra, "3.11", jax="0.10.2", flax="0.12.8")
    assert not allows("nnx", "3.12", jax="0.11.1", flax="0.12.8")
    assert not allows("nnx", "3.12", jax="0.11.2", flax="0.12.9")


@pytest.mark.parametrize(
    ("jax", "flax", "remedy"),
    [
        ("0.11.2", "0.12.9", '`pip install "flax>=0.12.10"`'),
        ("0.12.2", "0.12.12", '`pip install "jax==0.12.1"`'),
        ("0.12.2", "0.12.8", '`pip install "jax==0.12.1" "flax>=0.12.10"`'),
        ("0.13.0.dev1", "0.12.12", "Upgrade Flax"),
    ],
)
def test_the_advice_for_a_pair_that_fails(jax, flax, remedy):
    assert remedy in advice(jax, flax)


def test_an_nnx_that_cannot_be_imported_is_explained(monkeypatch):
    monkeypatch.delattr("flax.nnx")
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=r"Flax \S+ cannot import its NNX beside JAX"):
        runpy.run_path(ROOT / "jaxdeform" / "nnx" / "_flax.py")


def test_what_the_package_imports_is_declared():
    imported = set()
    for path in ROOT.glob("jaxdeform/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    declared = {requirement.name for requirement in requirements("plot")}
    # JAX itself requires the jaxlib that matches it.
    assert imported - sys.stdlib_module_names - {"jaxdeform", "jaxlib"} == declared
