"""Compiles a problem's contenders, checks their results, and then times them."""

import abc
import contextlib
import dataclasses
import functools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.cases.inputs import normal
from benchmarks.harness import route, timing
from benchmarks.harness.contenders import (
    Arrays,
    Contender,
    Jax,
    Problem,
    compiled,
    with_backward,
    without_constants,
)
from benchmarks.harness.records import OUR_KERNELS, OUR_XLA, OURS, Result
from benchmarks.harness.workers import Alone
from jaxdeform._runtime.op import Kernels

# Against the XLA definition in exact float32. float32 contenders multiply in TF32.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 2e-3}
BYTES_A_MICROSECOND = 3.0e6  # the copy floor's rate, which is an H100's for a large copy


@dataclasses.dataclass
class Run:
    """How a case is to be measured."""

    dtype: str
    kernels: Kernels | None  # our contenders' `implementation`
    peers: bool
    alone: Alone


class OpCase(abc.ABC):
    """A case that is one problem."""

    @abc.abstractmethod
    def problem(self, dtype: str) -> Problem: ...

    def measure(self, run: Run) -> dict[str, Result]:
        problem = self.problem(run.dtype)
        with ThreadPoolExecutor() as pool:
            contest, draw = Contest(problem, run, pool), drawing(problem, pool)
        with run.alone():
            results, passes = contest.check(draw())
            timing.fill_in(results, passes)
        if problem.backward_moves:
            results["copy floor"] = _copy_floor(contest.shapes, problem.backward_moves)
        return results


class Contest:
    """A problem's programs, which compile in `pool`. They take any arrays of its shapes."""

    def __init__(self, problem: Problem, run: Run, pool: Executor) -> None:
        self.shapes = shapes_of(problem)
        self._tolerance = TOLERANCES[run.dtype]
        self._contenders = _contenders(problem, run)
        self._ready = {name: c.prepare(self.shapes, pool) for name, c in self._contenders.items()}
        exact = functools.partial(_exact, problem.op, self.shapes["y"].dtype)
        self._oracle = pool.submit(_untuned, functools.partial(with_backward, exact), self.shapes)
        self._distances = {
            frozenset(results): pool.submit(_untuned, _distances, results, results)
            for results in ({"y": self.shapes["y"]}, without_constants(self.shapes))
        }

    def check(self, arrays: Arrays) -> tuple[dict[str, Result], dict[str, list[timing.Pass]]]:
        """Every contender's result so far, and the passes of those that run."""
        want = self._oracle.result()(arrays)
        results = {name: Result(contender.role) for name, contender in self._contenders.items()}
        passes = {}
        for name, result in results.items():
            with noting_failure(result):
                outputs, passes[name] = self._ready[name](arrays)
                if result.role != "limit":
                    judge(name, result, self._errors(outputs, want), self._tolerance)
        return results, passes

    def _errors(self, outputs: list[Arrays], want: Arrays) -> list[tuple[str, float]]:
        errors = []
        for got in outputs:
            distances = self._distances[frozenset(got)].result()(got, {n: want[n] for n in got})
            errors += [(name, float(size)) for name, size in jax.device_get(distances).items()]
        return errors


def shapes_of(problem: Problem) -> Arrays:
    """Of the inputs, and of "y"."""
    inputs = jax.eval_shape(problem.inputs)
    y = jax.eval_shape(functools.partial(problem.op, implementation="xla"), **inputs)
    return {**inputs, "y": y}


def drawing(problem: Problem, pool: Executor) -> Callable[[], Arrays]:
    """Compiles the making of the inputs and the cotangent, which wait until they are needed."""
    y = shapes_of(problem)["y"]

    def draw() -> Arrays:
        return {**problem.inputs(), "y": normal(99, y.shape, y.dtype)}

    program = pool.submit(_untuned, draw)
    return lambda: program.result()()


def judge(name: str, result: Result, errors: list[tuple[str, float]], tolerance: float) -> None:
    """Notes the largest error, and raises if any is beyond the tolerance."""
    for part, size in errors:
        if not size <= tolerance:
            raise ArithmeticError(f"{name} is wrong: its error in {part} is {size:.1e}.")
    result.error = float(f"{max(size for _, size in errors):.2e}")


@contextlib.contextmanager
def noting_failure(result: Result) -> Iterator[None]:
    """Another's failure goes into its result. Ours, and a full GPU, end the case."""
    try:
        yield
    except Exception as error:
        if result.role == "ours" or is_out_of_memory(str(error)):
            raise
        traceback.print_exc(limit=-4)
        result.failure = " ".join(f"{type(error).__name__}: {error}".split())[:200]


def is_out_of_memory(message: str) -> bool:
    return "out of memory" in message.lower().replace("_", " ")


def _contenders(problem: Problem, run: Run) -> dict[str, Contender]:
    def ours(implementation: Any) -> Callable[..., Array]:
        return functools.partial(problem.op, implementation=implementation)

    taken = route.taken(ours(run.kernels), jax.eval_shape(problem.inputs))
    if (forced := getattr(run.kernels, "route", None)) and forced not in (taken or ()):
        raise ValueError(f"This case cannot go by {forced}. It takes {taken}.")
    contenders: dict[str, Contender] = {OURS: Jax("ours", ours(run.kernels))}
    if taken is None and run.kernels is None:
        contenders[OUR_KERNELS] = Jax("ours", ours("pallas"))
    if run.peers:
        contenders[OUR_XLA] = Jax("peer", ours("xla"))
    return contenders | problem.others if run.peers else contenders


def _untuned(function: Callable[..., Any], *args: Any) -> Any:
    """For a program that is not timed."""
    return compiled(function, *args, autotune=False)


def _exact(op: Callable[..., Array], dtype: Any, **arrays: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        wide = {name: array.astype(jnp.float32) for name, array in arrays.items()}
        return op(**wide, implementation="xla").astype(dtype)


def _distances(got: Arrays, want: Arrays) -> Mapping[str, Array]:
    def distance(got: Array, want: Array) -> Array:
        got, want = got.astype(jnp.float32), want.astype(jnp.float32)
        size = jnp.maximum(jnp.sum(want**2), 1e-30)  # a map that no box reads has no gradient
        return jnp.sqrt(jnp.sum((got - want) ** 2) / size)

    return jax.tree.map(distance, got, want)


def _copy_floor(shapes: Arrays, backward_moves: int) -> Result:
    sizes = {name: math.prod(a.shape) * a.dtype.itemsize for name, a in shapes.items()}
    output, inputs = sizes.pop("y"), sum(sizes.values())
    moved = inputs + output, (1 + backward_moves) * inputs + 2 * output
    return Result("limit", [size / BYTES_A_MICROSECOND for size in moved])
