import re
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from tests.tooling.test_docs import ROOT

pytestmark = pytest.mark.thorough


def run(*arguments):
    pytest.importorskip("matplotlib")
    command = [sys.executable, "-m", "examples.register", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("shape", [(40, 50), (1, 40, 50)])
def test_it_aligns_two_images_from_files(shape, tmp_path):
    moving = 1000 * ndimage.gaussian_filter(np.random.default_rng(0).random((40, 50)), 3)
    fixed = ndimage.shift(moving, (1.5, -2), mode="mirror")
    files = tmp_path / "fixed.npy", tmp_path / "moving.npy"
    np.save(files[0], fixed.reshape(shape))
    np.save(files[1], moving.reshape(shape))
    done = run(*files, "--picture", tmp_path / "a.png", "--output", tmp_path / "aligned.npy")
    assert re.search(r"step +80/80", done.stdout), done.stderr
    assert abs(np.load(tmp_path / "aligned.npy") - fixed).mean() < 0.03 * abs(moving - fixed).mean()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_two_shapes_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((3, 4)))
    np.save(tmp_path / "b.npy", np.ones((4, 3)))
    assert "two arrays of one shape" in run(tmp_path / "a.npy", tmp_path / "b.npy").stderr
