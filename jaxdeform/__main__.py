"""Reports what runs on this machine and on which routes, and checks every kernel against XLA."""

import functools
import importlib.metadata
import pprint
import sys
import textwrap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdeform
from jaxdeform._examples import EXAMPLES, Example
from jaxdeform._runtime.device import H100, Device, default_device, default_gpu
from jaxdeform._runtime.lowering import why_no_kernels
from jaxdeform._runtime.selections import configs
from jaxdeform._shapes.indexing import Shape

_LIMITS = {"float32": 1e-5, "tf32": 2e-3, "bfloat16": 1e-2, "float16": 2e-3}
_BATCH = (4099,)  # ragged, and large enough for the kernels that only large inputs take
_EXAMPLES = [
    *EXAMPLES,
    # With enough channels for the fused kernels, and enough pixels for the gradient to go by bins.
    Example(jaxdeform.deform_conv, {"x": (9, 64), "offset": (9, 2), "kernel": (2, 64, 8)}),
    Example(jaxdeform.grid_sample, {"x": (40, 40, 1), "grid": (50, 50, 2)}),
]


def _both_passes(example: Example, arrays: Any, cotangent: Any, **options: Any) -> Any:
    y, pullback = jax.vjp(functools.partial(example, **options), arrays)
    return y, pullback(cotangent)


def _default(example: Example) -> str:
    text = jax.jit(example.__call__).lower(example.arrays(_BATCH)).as_text()
    return "pallas" if "mosaic_gpu" in text else "xla"


def _config(example: Example, device: Device) -> Any:
    kernels = functools.partial(example, implementation="pallas")
    return configs(device, kernels, example.arrays(_BATCH, jnp.bfloat16))[0]


def _error(example: Example, dtype: str, batch: Shape = _BATCH) -> float:
    """The largest relative error of the kernels' output and gradients.

    "tf32" is float32 at the default precision.
    """
    arrays = example.arrays(batch, jnp.dtype("float32" if dtype == "tf32" else dtype))
    y = jax.eval_shape(example, arrays)
    inputs = arrays, np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
    wide = functools.partial(jax.tree.map, lambda a: np.asarray(a, np.float32))

    def run(implementation: str, precision: str, inputs: Any) -> Any:
        with jax.default_matmul_precision(precision):
            both = functools.partial(_both_passes, example, implementation=implementation)
            return jax.jit(both)(*inputs)

    got = run("pallas", "default" if dtype == "tf32" else "highest", inputs)
    want = run("xla", "highest", wide(inputs))
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), wide(got), want)
    return float(np.max(jax.tree.leaves(errors)))


def _main() -> int:
    device = jax.devices()[0]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax")]
    print(f"jaxdeform {jaxdeform.__version__}", *versions, sep=", ")
    print(f"{device.device_kind} ({' '.join(device.client.platform_version.split())})")
    reason = why_no_kernels("cuda" if default_gpu() else device.platform, default_device())
    if reason:
        print(f"The kernels cannot run here: {reason}.")

    print(f"\nEach example's kernels in bfloat16, on {'an H100' if reason else 'this card'}:")
    for example in _EXAMPLES:
        config = pprint.pformat(_config(example, H100 if reason else default_device()), width=96)
        print(f"\n{example.op.__name__} of {_BATCH[0]} x {dict(example.shapes)}")
        print(textwrap.indent(config, "    "))

    print(f"\n{'op':18}{'default':9}{'' if reason else 'error in ' + ', '.join(_LIMITS)}")
    failures = 0
    for example in _EXAMPLES:
        print(f"{example.op.__name__:18}{_default(example):9}", end="", flush=True)
        for dtype, limit in {}.items() if reason else _LIMITS.items():
            error = _error(example, dtype)
            failures += not error <= limit
            print(f"{error:.0e} {'ok' if error <= limit else 'WRONG':7}", end="", flush=True)
        print()
    if failures:
        print(
            f'\n{failures} checks failed. Pass implementation="xla" to those ops on this machine.'
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(_main())
