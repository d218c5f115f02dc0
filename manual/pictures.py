"""Redraws the manual's pictures, by running three examples and the tour: `make pictures`."""

import base64
import io
import itertools
import pathlib
import re
import subprocess
import sys
import tempfile

import nbclient
import nbformat
from PIL import Image

ROOT = pathlib.Path(__file__).parent.parent
PICTURES = ROOT / "docs" / "pictures"


def save(picture: Image.Image, name: str) -> None:
    """With a palette, which makes a photograph's file several times smaller."""
    picture.convert("RGB").quantize(kmeans=1).save(PICTURES / f"{name}.png", optimize=True)


def example(name: str) -> None:
    path, program = PICTURES / f"{name}.png", ROOT / "examples" / f"{name}.py"
    subprocess.run([sys.executable, program, "--picture", path], check=True)
    save(Image.open(path), name)


def detector() -> None:
    """After the default training run, which takes minutes."""

    def run(command: str, *options: str) -> None:
        module = f"examples.rtdetr.{command}"
        subprocess.run([sys.executable, "-m", module, *options], check=True, cwd=ROOT)

    with tempfile.TemporaryDirectory() as folder:
        run("train", "--out", folder)
        run("detect", f"{folder}/data/val/2.png", "--run", folder, "--picture", f"{folder}/out.png")
        save(Image.open(f"{folder}/out.png"), "detector")


def tour() -> None:
    """A page asks for a picture by the first name in the heading of its section of the tour."""
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    notebook = nbformat.read(ROOT / "notebooks" / "1_tour.ipynb", as_version=4)
    cells = nbclient.execute(notebook, cwd=str(ROOT / "notebooks")).cells
    for text, code in itertools.pairwise(cells):
        heading = re.match(r"## `(\w+)`", text.source)
        if heading and f"(pictures/{heading[1]}.png)" in pages:
            png = base64.b64decode(code.outputs[-1].data["image/png"])
            save(Image.open(io.BytesIO(png)), heading[1])


if __name__ == "__main__":
    example("digits")
    example("register")
    detector()
    tour()
