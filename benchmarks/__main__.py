"""Times the ops beside their peers on a GPU, after checking every result."""

import argparse
import importlib.metadata
import os
import pathlib
import sys
import time
from collections.abc import Mapping, Sequence

import jax

from benchmarks import chart, measure, report, tables, workers
from benchmarks.contenders import installed
from benchmarks.figures import Figures
from benchmarks.tables import Table, Task


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    cases = list(dict.fromkeys(tables.stem(case) for op in tables.CASES.values() for case in op))
    add("--op", nargs="+", choices=[*tables.CASES, "summary"])
    add("--case", nargs="+", choices=cases, default=[], metavar="CASE", help=", ".join(cases))
    add("--dtype", nargs="+", choices=measure.TOLERANCES, help="bfloat16 by default")
    add("--capability", help="take the route of another card, such as 8.0")
    add("--all", action="store_true", help="every table in the docs")
    add("--no-peers", action="store_true", help="time jaxdeform alone")
    add("--kernels", action="store_true", help="print each of our kernels' time")
    add("--jobs", type=int, default=1, help="how many cases to compile at once")
    add("--timeout", type=float, default=600, help="seconds for a case to compile, and to be timed")
    add("--json", type=pathlib.Path, help="keep every figure here, and skip the cases that it has")
    add("--write", action="store_true", help="update the docs' tables and chart")
    return parser


def _plan(arguments: argparse.Namespace) -> dict[Table, list[Task]]:
    if arguments.all and (arguments.op or arguments.dtype or arguments.capability):
        raise ValueError("--all takes the place of --op, --dtype and --capability")
    if arguments.write and (arguments.case or arguments.no_peers):
        raise ValueError("--write replaces whole tables, so it needs every case and the peers")
    if arguments.jobs < 1 or arguments.timeout <= 0:
        raise ValueError("--jobs and --timeout must be positive")
    ops, dtypes = arguments.op or tables.CASES, arguments.dtype or ["bfloat16"]
    named = [Table(op, dtype, arguments.capability) for op in ops for dtype in dtypes]
    wanted = tables.published() if arguments.all else named
    for table in wanted if arguments.write else ():
        report.read(str(table))  # which fails if the docs have no place for it
    if not (plan := tables.plan(wanted, arguments.case, not arguments.no_peers)):
        raise ValueError("none of these ops has any of these cases")
    return plan


def _setting() -> str:
    if (backend := jax.default_backend()) != "gpu":
        raise ValueError(f"the benchmark needs an NVIDIA GPU, but JAX runs on {backend}")
    packages = filter(installed, ("jax", "torch", "torchvision", "deformops"))
    versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
    return ", ".join([jax.devices()[0].device_kind, *versions])


def _measure(tasks: Sequence[Task], figures: Figures, jobs: int, timeout: float) -> None:
    began, turns = time.perf_counter(), workers.in_turns(Task.prepare, tasks, jobs, timeout)
    for count, (task, results) in enumerate(turns, 1):
        if results:
            figures.add(task, results)
        progress = f"{count}/{len(tasks)} after {time.perf_counter() - began:.0f} s"
        print(f"{progress}: {task}{'' if results else ' FAILED'}", file=sys.stderr)


def _show(plan: Mapping[Table, list[Task]], figures: Figures, kernels: bool, write: bool) -> None:
    for table, tasks in plan.items():
        cases = {task.case: figures.results[task] for task in tasks}
        text = f"{table.layout(cases)}\n\n{figures.setting}."
        print(f"\n{table}, microseconds\n\n{text}")
        for case, results in cases.items() if kernels and table.op != "steps" else ():
            print(f"{case}: {report.kernels(results['jaxdeform'])}")
        if write:
            report.write(str(table), text)
    if write:
        chart.draw(list(tables.EACH_OP))


def main(command: Sequence[str] | None = None) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU's memory is shared
    parser = _parser()
    arguments = parser.parse_args(command)
    try:
        plan, figures = _plan(arguments), Figures(arguments.json)
        tasks = dict.fromkeys(task for rows in plan.values() for task in rows)
        if missing := [task for task in tasks if task not in figures.results]:
            figures.hold_to(_setting())
    except ValueError as error:
        parser.error(str(error))
    _measure(missing, figures, arguments.jobs, arguments.timeout)

    failed = [task for task in missing if task not in figures.results]
    whole = {table: rows for table, rows in plan.items() if set(rows).isdisjoint(failed)}
    _show(whole, figures, arguments.kernels, arguments.write and not failed)
    if failed:
        names = "".join(f"\n  {task}" for task in failed)
        sys.exit(f"\nThese cases failed. Their tables are left out, and none is written:{names}")


if __name__ == "__main__":
    main()
