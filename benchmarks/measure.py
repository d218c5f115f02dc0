"""Compiles a problem's contenders, checks their results, and then times them."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from benchmarks.contenders import Jax, Pass, Problem, Role, Torch, normal

log = logging.getLogger("benchmarks")

# Against the XLA definition in exact float32. float32 contenders multiply in TF32.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 2e-3}
BYTES_A_MICROSECOND = 3.0e6  # what a large copy reads and writes on an H100


@dataclasses.dataclass
class Result:
    """Lists hold the forward pass, then forward + backward."""

    role: Role
    microseconds: list[float]
    scratch_bytes: list[int]
    error: float | None
    kernels: list[tuple[str, float]]  # of forward + backward


def prepare(
    case: str, problem: Problem, dtype: str, roles: Collection[Role], pool: Executor
) -> Callable[[], dict[str, Result]]:
    """Starts compiling in `pool`: ours, and others in these `roles`.

    Call the result to measure, once the pool is idle.
    """
    contenders: dict[str, Jax | Torch] = {
        "jaxdeform": Jax("ours", functools.partial(problem.op, implementation="pallas")),
        **{name: other for name, other in problem.others.items() if other.role in roles},
    }
    y = jax.eval_shape(problem.op, **problem.arrays)
    cotangent = normal(99, y.shape, y.dtype)

    def exact(**arrays: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            wide = {name: array.astype(jnp.float32) for name, array in arrays.items()}
            return problem.op(**wide, implementation="xla").astype(y.dtype)

    oracle = Jax("other", exact, {"xla_gpu_autotune_level": 0})

    def start(name: str, contender: Jax | Torch, cotangent: Array | None) -> Pass:
        began, ready = time.perf_counter(), contender.prepare(problem.arrays, cotangent)
        which = "forward" if cotangent is None else "forward + backward"
        log.info("%s, %s, %s: ready in %.0f s", case, name, which, time.perf_counter() - began)
        return ready

    expected = pool.submit(start, "oracle", oracle, cotangent)
    compiling = {
        name: [pool.submit(start, name, contender, c) for c in (None, cotangent)]
        for name, contender in contenders.items()
    }

    def measure() -> dict[str, Result]:
        want = expected.result().results()
        results = {
            name: _measure(name, contender, [p.result() for p in compiling[name]], want, dtype)
            for name, contender in contenders.items()
        }
        for name, quoted in problem.quoted.items() if "peer" in roles else ():
            results[name] = Result("peer", list(quoted), [], None, [])
        if problem.backward_moves:
            inputs = sum(array.nbytes for array in problem.arrays.values())
            forward = inputs + cotangent.nbytes
            both = forward + cotangent.nbytes + problem.backward_moves * inputs
            times = [size / BYTES_A_MICROSECOND for size in (forward, both)]
            results["copy floor"] = Result("limit", times, [0, 0], None, [])
        return results

    return measure


def _measure(
    name: str, contender: Jax | Torch, passes: list[Pass], want: dict[str, Array], dtype: str
) -> Result:
    worst = None
    if contender.role != "limit":
        errors = [(error(got, want[key]), key) for p in passes for key, got in p.results().items()]
        for size, key in errors:
            if not size <= (contender.tolerance or TOLERANCES[dtype]):
                raise ArithmeticError(f"{name} is wrong: its error in {key} is {size:.1e}.")
        worst = max(errors)[0]
    kernels = [p.kernel_times() for p in passes]
    times = [sum(us for _, us in call) for call in kernels]
    return Result(contender.role, times, [p.scratch_bytes() for p in passes], worst, kernels[-1])


def error(got: ArrayLike, want: ArrayLike) -> float:
    return float(_relative_distance(got, want))


@jax.jit
def _relative_distance(got: Array, want: Array) -> Any:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.sqrt(jnp.sum((got - want) ** 2) / jnp.sum(want**2))
