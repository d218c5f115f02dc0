"""Times the ops beside their peers on a GPU, after checking every result."""

import argparse
import dataclasses
import importlib.metadata
import json
import logging
import os
import pathlib
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, get_args

import jax

from benchmarks import (
    chart,
    deform_conv,
    depthwise_conv,
    measure,
    memory_bound,
    report,
    sampling,
    shapes,
    steps,
    stress,
)
from benchmarks.contenders import Role, installed
from jaxdeform._kernels import lanes

EACH_OP: dict[str, dict[str, Any]] = {
    "deform_conv": deform_conv.CASES,
    "deform_aggregate": sampling.AGGREGATE,
    "deform_attention": sampling.ATTENTION,
    "grid_sample": sampling.WARPS,
    "depthwise_conv": depthwise_conv.CASES,
    "normalize": memory_bound.NORMALIZE,
    "upsample_nearest": memory_bound.UPSAMPLE,
    "block_expand": memory_bound.BLOCKS,
}
OPS = {
    **EACH_OP,
    "between": memory_bound.BETWEEN,
    "shapes": shapes.CASES,
    "steps": steps.CASES,
    **stress.TABLES,
    "summary": {name: case for cases in EACH_OP.values() for name, case in cases.items()},
}
LAYOUTS: dict[str, Callable[[Any], str]] = {
    "shapes": report.summary,
    "summary": report.summary,
    "steps": report.training,
    **dict.fromkeys(stress.TABLES, report.variations),
}


def _stem(case: str) -> str:
    return case.split(":")[0]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    cases = list(dict.fromkeys(_stem(case) for op in OPS.values() for case in op))
    parser.add_argument(
        "--op", nargs="+", choices=OPS, default=[op for op in OPS if op != "summary"]
    )
    parser.add_argument("--case", nargs="+", choices=cases, metavar="CASE", help=", ".join(cases))
    parser.add_argument("--dtype", nargs="+", choices=measure.TOLERANCES, default=["bfloat16"])
    parser.add_argument("--no-peers", action="store_true", help="time jaxdeform alone")
    parser.add_argument("--capability", help="take the route of another card, such as 8.0")
    parser.add_argument("--kernels", action="store_true", help="print each of our kernels' time")
    parser.add_argument("--json", type=pathlib.Path, help="save every figure here")
    parser.add_argument("--write", action="store_true", help="update the docs' tables and chart")
    arguments = parser.parse_args()
    if arguments.write and (arguments.case or arguments.no_peers):
        parser.error("--write replaces whole tables, so it needs every case and the peers")
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmark needs an NVIDIA GPU, but JAX runs on {jax.default_backend()}")
    return arguments


def setting() -> str:
    packages = filter(installed, ("jax", "torch", "torchvision", "deformops"))
    versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
    return ", ".join([jax.devices()[0].device_kind, *versions])


def prepare(op: str, name: str, dtype: str, peers: bool, pool: Executor) -> Callable[[], Any]:
    """Starts compiling a case, with only those contenders that its table shows."""
    case, layout = OPS[op][name], LAYOUTS.get(op, report.table)
    if layout is report.training:
        return case.prepare(dtype, pool)
    shown: dict[Any, Any] = {report.table: get_args(Role), report.summary: ["peer"]}
    roles = shown.get(layout, []) if peers else []
    return measure.prepare(name, case.problem(dtype), dtype, roles, pool)


def run(op: str, dtype: str, arguments: argparse.Namespace) -> dict[str, Any]:
    names = [name for name in OPS[op] if not arguments.case or _stem(name) in arguments.case]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ready = list(pool.map(lambda n: prepare(op, n, dtype, not arguments.no_peers, pool), names))
    results = {}
    for name, measure_case in zip(names, ready, strict=True):
        results[name] = measure_case()
        if arguments.kernels and op != "steps":
            print(f"{name}: {report.kernels(results[name]['jaxdeform'])}", flush=True)
    return results


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    measure.log.setLevel(logging.INFO)
    measure.log.addHandler(logging.StreamHandler())
    arguments, figures = parse(), {}
    route = f" as {arguments.capability}" if arguments.capability else ""
    if arguments.capability:
        lanes.capability = lambda: tuple(map(int, arguments.capability.split(".")))  # type: ignore[assignment, return-value]
    for op in arguments.op:
        for dtype in arguments.dtype:
            if not (results := run(op, dtype, arguments)):
                continue
            table = LAYOUTS.get(op, report.table)(results)
            key, text = f"{op} {dtype}{route}", f"{table}\n\n{setting()}."
            print(f"\n{key}, microseconds\n\n{text}", flush=True)
            figures[key] = results
            if arguments.write:
                report.write(key, text)
            if arguments.json:
                arguments.json.write_text(json.dumps(figures, default=dataclasses.asdict))
    if arguments.write:
        chart.draw(list(EACH_OP))


if __name__ == "__main__":
    main()
