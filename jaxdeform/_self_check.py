"""Holds the kernels of every route that a card can take to XLA's results, in both passes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES, Example
from jaxdeform._runtime import routes
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Kernels
from jaxdeform._runtime.selections import configs

# On the relative error. "tf32" is float32 at the default precision.
LIMITS = {"float32": 1e-5, "tf32": 2e-3, "bfloat16": 1e-2, "float16": 2e-3}
_EXACT = "float32", "bfloat16", "float16"
_ON_TENSOR_CORES = "tf32", "bfloat16", "float16"


@dataclasses.dataclass(frozen=True)
class Check:
    example: Example
    batch: int
    dtype: str
    kernels: Kernels

    def __str__(self) -> str:
        return " ".join([self.example.op.__name__, self.dtype, *self.routes()])

    def arrays(self) -> dict[str, Any]:
        dtype = jnp.dtype("float32" if self.dtype == "tf32" else self.dtype)
        return self.example.arrays((self.batch,), dtype)

    def config(self) -> Any:
        assert self.kernels.device
        return configs(self.kernels.device, self.on_kernels, self.arrays())[0]

    def routes(self) -> list[str]:
        return list(dict.fromkeys(routes.names(self.config())))

    def on_kernels(self, arrays: dict[str, Any]) -> Any:
        with jax.default_matmul_precision("default" if self.dtype == "tf32" else "highest"):
            return self.example(arrays, implementation=self.kernels)

    def error(self) -> float:
        """The largest of the output's and the gradients'. It is infinite if two runs differ."""
        arrays, wide = self.arrays(), functools.partial(jax.tree.map, np.float32)
        y = jax.eval_shape(self.example, arrays)
        cotangent = np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
        both = jax.jit(functools.partial(_both_passes, self.on_kernels))
        got, again = (jax.tree.leaves(jax.device_get(both(arrays, cotangent))) for _ in range(2))
        if any(a.tobytes() != b.tobytes() for a, b in zip(got, again, strict=True)):
            return np.inf
        with jax.default_matmul_precision("highest"):
            on_xla = functools.partial(self.example, implementation="xla")
            want = jax.jit(functools.partial(_both_passes, on_xla))(*wide((arrays, cotangent)))
        pairs = zip(wide(got), jax.tree.leaves(jax.device_get(want)), strict=True)
        return np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs])


def _both_passes(function: Any, arrays: Any, cotangent: Any) -> Any:
    y, pullback = jax.vjp(function, arrays)
    return y, pullback(cotangent)


def _conv(channels: int, features: int, offset_groups: int = 1, groups: int = 1) -> Example:
    pixels, samples = (33, 32), 9 * offset_groups
    shapes = {
        "x": (*pixels, channels),
        "offset": (*pixels, 2 * samples),
        "mask": (*pixels, samples),
    }
    return Example(jd.deform_conv, shapes | {"kernel": (3, 3, channels // groups, features)})


def _depthwise(x: tuple[int, ...], size: tuple[int, ...], **options: Any) -> Example:
    shapes = {"x": x, "kernel": (*size, 1, x[-1]), "bias": x[-1:]}
    return Example(jd.depthwise_conv, shapes, options)


_ATTENTION = Example(
    jd.deform_attention,
    {"value": (500, 2, 32), "locations": (30, 2, 2, 4, 2), "weights": (30, 2, 2, 4)},
    {"level_shapes": ((20, 20), (10, 10))},
)
_WARP = Example(jd.warp, {"x": (40, 41, 3), "flow": (40, 41, 2)}, {"mode": "bicubic"})
# Enough samples on one pixel that several blocks share them.
_CROWDED = Example(jd.grid_sample, {"x": (2, 2, 8), "grid": (20_000, 2)})
# The routes that the ops' small examples miss: each one's name, a call, its batch and its dtypes.
_ROUTES: list[tuple[str | None, Example, int, tuple[str, ...]]] = [
    ("fused", _conv(64, 64), 2, _ON_TENSOR_CORES),
    ("fused", _conv(128, 128, groups=8), 16, ("bfloat16",)),
    ("products", _conv(64, 64, offset_groups=8), 16, ("tf32", "float16")),
    ("products", _ATTENTION, 3, _EXACT),
    ("products", _CROWDED, 2, ("bfloat16",)),
    ("shared-memory", _WARP, 3, ("float32",)),
    ("shared-memory", _ATTENTION, 3, ("bfloat16",)),
    ("shared-memory", _CROWDED, 2, ("float32",)),
    ("tensor-cores", _depthwise((28, 27, 16), (9, 9)), 8, ("bfloat16",)),
    ("tensor-cores", _depthwise((56, 56, 64), (21, 21), activation="silu"), 8, ("float16",)),
    ("both-gradients", _depthwise((33, 36, 8), (3, 3)), 2, ("bfloat16",)),
    ("through-activation", _depthwise((99, 8), (4,), activation="silu"), 2, ("float32",)),
    (None, Example(jd.normalize, {"x": (100_001,)}), 3, ("float32",)),
]


def checks(device: Device) -> Iterator[Check]:
    """Each op's example in each dtype, and then each other route that this card can take."""
    # The batch is ragged, and has more blocks than run at once.
    for route, example, batch, dtypes in [(None, e, 4099, _EXACT) for e in EXAMPLES] + _ROUTES:
        for dtype in dtypes:
            check = Check(example, batch, dtype, Kernels(device, route))
            if route is None or route in check.routes():
                yield check
