"""Times whole training steps, on the kernels and on the XLA implementation."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import models
from benchmarks.contenders import Pass, compiled, normal
from benchmarks.measure import error
from benchmarks.sampling import PYRAMID

_STEPS = 20
# The two sides round differently in every layer, and the samples that this moves across a pixel's
# edge change their slope. The ops' own tables hold each result to far less.
_TOLERANCE = 0.1


@dataclasses.dataclass
class Result:
    device_milliseconds: float
    wall_milliseconds: float
    peak_bytes: int


@dataclasses.dataclass
class Case:
    model: Callable[..., Any]
    x: tuple[int, ...]

    def prepare(self, dtype: str) -> Callable[[], dict[str, Result]]:
        """Compiles and compares the two steps. Call the result to time them."""
        x = normal(0, self.x, dtype)
        shapes = jax.eval_shape(self.model(dtype, "xla").init, jax.random.key(0), x)
        variables = jax.device_put(_like_trained(shapes))

        def compile_step(implementation: str) -> Any:
            return compiled(_step(self.model(dtype, implementation)), variables, x)

        with ThreadPoolExecutor() as pool:
            ours, theirs = pool.map(compile_step, ("pallas", "xla"))
        distance = error(_change(ours, variables, x), _change(theirs, variables, x))
        if not distance <= _TOLERANCE:
            raise ArithmeticError(f"The two steps' updates are {distance:.1e} apart.")
        steps = {"jaxdeform": ours, "our XLA": theirs}
        return lambda: {name: _time(step, variables, x) for name, step in steps.items()}


def _like_trained(shapes: Any) -> Any:
    """Random variables. A fresh layer's offsets would be regular, which flatters the caches."""
    random = np.random.default_rng(0)

    def draw(path: Any, shape: Any) -> np.ndarray:
        layer, name = (key.key for key in path[-2:])
        if name == "kernel":
            return random.normal(0, math.prod(shape.shape[:-1]) ** -0.5 / 2, shape.shape)
        if name == "bias" and layer in ("offset", "sampling_offsets"):
            return random.normal(0, 2, shape.shape)
        return np.full(shape.shape, name in ("scale", "var"))

    return jax.tree.map_with_path(lambda path, s: draw(path, s).astype(s.dtype), shapes)


def _step(model: Any) -> Callable[[Any, Array], Any]:
    def loss(params: Any, variables: Any, x: Array) -> Array:
        y = model.apply({**variables, "params": params}, x).astype(jnp.float32)
        return jnp.mean((y - jnp.arange(y.shape[-1]) % 2) ** 2)

    def step(variables: Any, x: Array) -> Any:
        gradients = jax.grad(loss)(variables["params"], variables, x)
        params = jax.tree.map(lambda p, g: p - 0.01 * g, variables["params"], gradients)
        return {**variables, "params": params}

    return step


def _change(step: Any, variables: Any, x: Array) -> np.ndarray:
    before, after = (jax.tree.leaves(jax.device_get(v)) for v in (variables, step(variables, x)))
    return np.concatenate([(b - a).ravel() for a, b in zip(before, after, strict=True)])


def _time(step: Any, variables: Any, x: Array) -> Result:
    def run(count: int = 1) -> Any:
        return jax.block_until_ready(functools.reduce(step, [x] * count, variables))

    run(2)
    began = time.perf_counter()
    run(_STEPS)
    wall = (time.perf_counter() - began) / _STEPS
    memory = step.memory_analysis()
    kernels = Pass(run, run, lambda: memory.temp_size_in_bytes).kernel_times()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Result(sum(us for _, us in kernels) / 1000, 1000 * wall, peak)


CASES = {
    "resnet-50": Case(models.ResNet50, (2, 800, 1344, 3)),
    "detr-6-layers": Case(
        functools.partial(models.Encoder, levels=PYRAMID), (2, sum(map(math.prod, PYRAMID)), 256)
    ),
}
