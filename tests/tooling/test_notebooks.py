"""The notebooks run from top to bottom, at a small size."""

import os
import re

import pytest

from notebooks.refresh import HERE, refreshed
from tests.convert.test_pretrained import require_model
from tests.support.harness import ON_GPU

NOTEBOOKS = sorted(HERE.glob("*.ipynb"))
# What overrides a notebook's parameters, what it must print, and how many pictures it draws.
SMALL = {
    "1_tour": ("", r"found \(dy, dx\) = \(1\.50, -2\.25\)", 15),
    "2_training": ("STEPS = 150", r"true motion: 0\.[2-9]", 2),
    "3_porting": ("SIZE, STEPS = 64, 3", r"(?s)(largest difference from torch.*){3}", 2),
    "4_benchmark": (
        "SHAPE, CASES, PEERS = (1, 8, 8, 8), ['rcnn-c5'], False",
        r"\| rcnn-c5 \| \d+ / \d+ \|" if ON_GPU else r"(?s)has not run.*usage: python -m bench",
        1,
    ),
}
notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@notebooks
def test_the_first_cell_is_the_shared_one(path):
    assert path.read_text() == refreshed(path), "run `make notebooks`"


@pytest.mark.thorough
@notebooks
def test_notebook(path, monkeypatch):
    for package in ("nbclient", "ipykernel", "matplotlib", "sklearn"):
        pytest.importorskip(package)
    import nbclient
    import nbformat

    if path.stem == "3_porting":
        pytest.importorskip("transformers")
        require_model("timm/resnet18.a1_in1k")
    overrides, printed, pictures = SMALL[path.stem]
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{overrides}"
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent), prepend=os.pathsep)
    nbclient.execute(notebook, cwd=HERE)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(o.get("text") or o.get("data", {}).get("text/markdown", "") for o in outputs)
    assert ("kernels are running" if ON_GPU else "XLA is running") in text
    assert re.search(printed, text), text
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
