"""Says what runs on this machine, and checks the kernels of every route against XLA."""

import argparse
import importlib.metadata
import pprint
import sys
import textwrap
import time
import traceback

import jax

import jaxdeform
from jaxdeform import _self_check
from jaxdeform._runtime.device import default_device, default_gpu
from jaxdeform._runtime.lowering import why_no_kernels


def _machine() -> str:
    device = jax.devices()[0]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax")]
    card = f"{device.device_kind} ({' '.join(device.client.platform_version.split())})"
    return ", ".join([f"jaxdeform {jaxdeform.__version__}", *versions, card])


def _outcome(check: _self_check.Check) -> tuple[bool, str]:
    try:
        error = check.error()
    except Exception:  # a route that crashes is reported, and the others still run
        traceback.print_exc(limit=-3)
        return False, "CRASHED"
    passed = error <= _self_check.LIMITS[check.dtype]
    return passed, f"{'ok' if passed else 'WRONG'}, error {error:.0e}"


def main(command: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jaxdeform", description=__doc__)
    about = "only print the routes and tile sizes that each check gets; without a GPU, an H100's"
    parser.add_argument("--configs", action="store_true", help=about)
    arguments, device = parser.parse_args(command), default_device()
    if arguments.configs:
        for check in _self_check.checks(device):
            print(
                check, textwrap.indent(pprint.pformat(check.config(), width=96), "    "), sep="\n"
            )
        return 0
    if reason := why_no_kernels("cuda" if default_gpu() else jax.default_backend(), device):
        print(f"{_machine()}: XLA runs every op, since the kernels cannot run: {reason}.")
        return 0

    checks, failed, began = list(_self_check.checks(device)), [], time.monotonic()
    for number, check in enumerate(checks, 1):
        print(f"{number:2}/{len(checks)} {check}: ", end="", flush=True)
        passed, outcome = _outcome(check)
        print(outcome, flush=True)
        failed += [str(check)] * (not passed)
    if failed:
        print('Pass implementation="xla" to the ops that failed, and please report this line:')
    tally = f"{len(checks) - len(failed)} of {len(checks)} checks passed"
    failures = f" Failed: {'; '.join(failed)}." * bool(failed)
    print(f"{_machine()}: {tally} in {time.monotonic() - began:.0f} s.{failures}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
