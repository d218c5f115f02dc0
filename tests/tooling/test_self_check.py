"""`python -m jaxdeform` reaches every route that a card can take, and notices a wrong kernel."""

import dataclasses
import subprocess
import sys

import jax
import pytest

import jaxdeform as jd
from jaxdeform import __main__ as command
from jaxdeform import _self_check
from jaxdeform._ops.normalize.op import Normalize
from jaxdeform._runtime.device import H100, L4, T4
from tests.support.harness import ON_GPU, needs_gpu
from tests.support.launches import launched
from tests.support.programs import PROGRAMS
from tests.tooling.test_docs import ROOT


@pytest.mark.thorough
@pytest.mark.parametrize("card", [T4, L4, H100], ids=str)
def test_it_launches_every_kernel_that_a_card_can(card):
    checked = {
        kernel.name
        for check in _self_check.checks(card)
        for kernel in launched(check.on_kernels, check.arrays(), card)
    }
    assert checked == set().union(*(program.route_on(card) for program in PROGRAMS.values()))


@pytest.fixture
def normalize_alone(kernels, device, monkeypatch, retrace):
    """Two small checks, on kernels that run even without a GPU."""
    checks = (c for c in _self_check.checks(device) if c.example.op is jd.normalize)
    few = [dataclasses.replace(next(checks), batch=5) for _ in range(2)]
    monkeypatch.setattr(_self_check, "checks", lambda _: few)


def test_its_last_line_counts_what_passed(normalize_alone, capsys):
    assert command.main([]) == 0
    first, _, last = capsys.readouterr().out.splitlines()
    assert first.startswith(" 1/2 normalize float32: ok")
    assert f"jax {jax.__version__}" in last and "2 of 2 checks passed" in last


@pytest.mark.parametrize(
    ("backward", "verdict"), [(lambda *arguments: arguments[-1], "WRONG"), (None, "CRASHED")]
)
def test_a_bad_kernel_fails_it(backward, verdict, normalize_alone, monkeypatch, capsys):
    monkeypatch.setattr(Normalize, "backward", backward)
    assert command.main([]) == 1
    printed = capsys.readouterr().out
    assert printed.count(verdict) == 2 and "0 of 2 checks passed" in printed
    assert printed.endswith("Failed: normalize float32; normalize bfloat16.\n")


def test_configs_are_printed_only_when_asked_for(normalize_alone, capsys):
    command.main(["--configs"])
    assert capsys.readouterr().out.count("    Config(") == 2
    command.main([])
    assert "Config(" not in capsys.readouterr().out


@pytest.mark.skipif(ON_GPU, reason="is about a machine without one")
def test_without_a_gpu_it_says_why():
    done = subprocess.run([sys.executable, "-m", "jaxdeform"], cwd=ROOT, capture_output=True)
    assert not done.returncode and b"they need an NVIDIA GPU" in done.stdout


@needs_gpu
@pytest.mark.parametrize("sixth", range(6))
def test_the_other_routes_pass_it(sixth, kernels, device):
    """The conformance tests have the ops' own examples."""
    checks = [check for check in _self_check.checks(device) if check.kernels.route][sixth::6]
    errors = {str(check): check.error() / _self_check.LIMITS[check.dtype] for check in checks}
    assert errors and all(error <= 1 for error in errors.values()), errors
