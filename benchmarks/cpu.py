"""Times the XLA path on the CPU in float32, beside torch, torchvision and JAX's own functions."""

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import pathlib
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from benchmarks.cases import catalog
from benchmarks.harness import measure, source
from benchmarks.harness.contenders import (
    Contender,
    Jax,
    Problem,
    compiled,
    installed,
    with_backward,
)
from benchmarks.harness.records import OURS, WHOLE_BATCH, Record, Result, Setting, Task
from benchmarks.harness.timing import Pass
from benchmarks.report import pages, published, tables

_PEER_PACKAGES = "torch", "torchvision"
_PEERS = "torch", "jax.scipy", "jax.image"  # the other libraries have only GPU kernels
_ROUNDS = 7
_PATIENCE_SECONDS = 2  # for all calls of one pass, beyond the three that a median needs


def with_smaller_batch(case: Any) -> Any:
    """A sixteenth, but two images if there were two: torch gives an image to a thread."""
    if not hasattr(case, "images") and not hasattr(case, "x"):
        return case
    batch = case.images if hasattr(case, "images") else case.x[0]
    batch = min(batch, max(batch // 16, 2))
    fields = {"images": batch} if hasattr(case, "images") else {"x": (batch, *case.x[1:])}
    return dataclasses.replace(case, **fields)


def measure_case(case: Any) -> dict[str, Result]:
    problem = with_smaller_batch(case).problem("float32")
    peers = {name: peer for name, peer in problem.others.items() if name.startswith(_PEERS)}
    contenders: dict[str, Contender] = {OURS: Jax("ours", _default(problem)), **peers}
    shapes = measure.shapes_of(problem)
    with ThreadPoolExecutor(1) as pool:
        ready = {name: contender.prepare(shapes, pool) for name, contender in contenders.items()}
        arrays = measure.drawing(problem, pool)()
    results = {name: Result(contender.role) for name, contender in contenders.items()}
    outputs, passes = {}, {}
    for name in contenders:
        (*_, outputs[name]), passes[name] = ready[name](arrays)
        errors = [(part, _error(got, outputs[OURS][part])) for part, got in outputs[name].items()]
        if name != OURS:
            measure.judge(name, results[name], errors, measure.TOLERANCES["float32"])
    for works in zip(*passes.values(), strict=True):
        for result, (wall, processor) in zip(results.values(), _in_turns(works), strict=True):
            result.wall_us.append(round(1e6 * wall))
            result.device_us.append(round(1e6 * processor))
    results[OURS].memory_bytes = [work.memory_bytes() for work in passes[OURS]]
    return results | {WHOLE_BATCH: Result("limit", memory_bytes=[gradient_scratch(case)])}


def gradient_scratch(case: Any) -> int:
    """The bytes that forward + backward takes in float32. It is compiled, and not run."""
    problem = case.problem("float32")
    program = compiled(
        functools.partial(with_backward, _default(problem)), measure.shapes_of(problem)
    )
    return program.memory_analysis().temp_size_in_bytes


def _default(problem: Problem) -> Callable[..., Any]:
    return functools.partial(problem.op, implementation=None)


def _error(got: Any, want: Any) -> float:
    return float(np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want))


def _in_turns(works: Sequence[Pass]) -> list[tuple[float, float]]:
    """Each one's median seconds by the wall clock, and on all cores. They take turns, so that
    other work on the machine slows them alike."""
    readings: list[list[tuple[float, float]]] = [[] for _ in works]
    for number in range(_ROUNDS):
        for work, so_far in zip(works, readings, strict=True):
            if number < 3 or sum(wall for wall, _ in so_far) < _PATIENCE_SECONDS:
                if not so_far or so_far[-1][0] < _PATIENCE_SECONDS / _ROUNDS:
                    work.seconds()  # while the last one's threads stop spinning
                began = time.process_time()
                so_far.append((work.seconds(), time.process_time() - began))
    return [statistics.median_low(so_far) for so_far in readings]


def _setting(commit: str | None) -> Setting:
    info = pathlib.Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    model, load = named[1] if named else platform.machine(), os.getloadavg()[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = f"{model}, cores in use {cores}, load {load:.1f} at the start"
    packages = filter(installed, ("jax", *_PEER_PACKAGES))
    versions = {package: importlib.metadata.version(package) for package in packages}
    return Setting(machine, versions, commit or source.commit(), source.digest())


def main(command: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    names = [task.case for task in catalog.ON_CPU]
    add = parser.add_argument
    add("--case", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names))
    add("--commit", help="to record with the figures, in a copy that git does not know")
    add("--write", action="store_true", help="update benchmarks/results and the docs")
    arguments = parser.parse_args(command)
    if arguments.write and not all(map(installed, _PEER_PACKAGES)):
        parser.error("--write needs torch and torchvision")
    try:
        setting = _setting(arguments.commit)
    except ValueError as error:
        parser.error(str(error))
    done: dict[Task, Record] = {}
    for task in (catalog.ON_CPU[names.index(case)] for case in arguments.case):
        done[task] = Record(task, True, setting, measure_case(catalog.CASES[task.op][task.case]))
        print(f"{len(done)}/{len(arguments.case)}: {task}", file=sys.stderr, flush=True)
        if arguments.write:
            published.update_on_cpu(done[task])
    print(tables.on_cpu(done, done))
    if arguments.write:
        pages.write()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
