"""Compiles a problem's contenders, checks their results, and then times them."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from benchmarks.contenders import Jax, Pass, Problem, Role, Torch, normal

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
    problem: Problem, dtype: str, roles: Collection[Role], kernels: Any = "pallas"
) -> Callable[[], dict[str, Result]]:
    """Compiles and checks ours, and the others in these `roles`. Call the result to time them."""
    contenders: dict[str, Jax | Torch] = {
        "jaxdeform": Jax("ours", functools.partial(problem.op, implementation=kernels)),
        **{name: other for name, other in problem.others.items() if other.role in roles},
    }
    y = jax.eval_shape(problem.op, **problem.arrays)
    cotangent = normal(99, y.shape, y.dtype)

    def exact(**arrays: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            wide = {name: array.astype(jnp.float32) for name, array in arrays.items()}
            return problem.op(**wide, implementation="xla").astype(y.dtype)

    oracle = Jax("other", exact, {"xla_gpu_autotune_level": 0})

    with ThreadPoolExecutor() as pool:
        expected = pool.submit(oracle.prepare, problem.arrays, cotangent)
        compiling = {
            name: [pool.submit(contender.prepare, problem.arrays, c) for c in (None, cotangent)]
            for name, contender in contenders.items()
        }
    passes = {name: [p.result() for p in both] for name, both in compiling.items()}
    want = expected.result().results()
    errors = {
        name: _check(name, passes[name], want, contender.tolerance or TOLERANCES[dtype])
        for name, contender in contenders.items()
        if contender.role != "limit"
    }

    def measure() -> dict[str, Result]:
        results = {
            name: _time(contender.role, passes[name], errors.get(name))
            for name, contender in contenders.items()
        }
        if "peer" in roles and "H100" in jax.devices()[0].device_kind:
            for name, quoted in problem.quoted.items():
                results[name] = Result("peer", list(quoted), [], None, [])
        if problem.backward_moves:
            inputs = sum(array.nbytes for array in problem.arrays.values())
            forward = inputs + cotangent.nbytes
            both = forward + cotangent.nbytes + problem.backward_moves * inputs
            times = [size / BYTES_A_MICROSECOND for size in (forward, both)]
            results["copy floor"] = Result("limit", times, [0, 0], None, [])
        return results

    return measure


def _check(name: str, passes: list[Pass], want: dict[str, Array], tolerance: float) -> float:
    """The largest error."""
    errors = [(error(got, want[key]), key) for p in passes for key, got in p.results().items()]
    for size, key in errors:
        if not size <= tolerance:
            raise ArithmeticError(f"{name} is wrong: its error in {key} is {size:.1e}.")
    return max(errors)[0]


def _time(role: Role, passes: list[Pass], worst: float | None) -> Result:
    kernels = [p.kernel_times() for p in passes]
    times = [sum(us for _, us in call) for call in kernels]
    return Result(role, times, [p.scratch_bytes() for p in passes], worst, kernels[-1])


def error(got: ArrayLike, want: ArrayLike) -> float:
    return float(_relative_distance(got, want))


@jax.jit
def _relative_distance(got: Array, want: Array) -> Any:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.sqrt(jnp.sum((got - want) ** 2) / jnp.sum(want**2))
