"""Times the ops beside their peers on a GPU, after checking every result."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import os
import pathlib
import re
import signal
import sys
import time

import jax

from benchmarks.cases import catalog
from benchmarks.harness import measure, records, route, source, workers
from benchmarks.harness.contenders import installed
from benchmarks.harness.records import Record, Records, Setting, Task
from benchmarks.report import pages, published, tables

Plan = dict[Task, bool]  # each task, and whether it has peers

_BYTES_A_JOB = 5e9


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    cases = list(dict.fromkeys(catalog.stem(case) for op in catalog.CASES.values() for case in op))
    add(
        "--op", nargs="+", choices=[*catalog.CASES, "summary"], help="summary, every op, by default"
    )
    add("--case", nargs="+", choices=cases, default=[], metavar="CASE", help=", ".join(cases))
    add("--dtype", nargs="+", choices=measure.TOLERANCES, help="bfloat16 by default")
    add("--capability", help="take the routes of another card, such as 7.5")
    add("--route", choices=route.NAMES, help="take this route; a case that cannot, fails")
    add("--all", action="store_true", help="what the docs publish, of any --op, --case and --dtype")
    add("--no-peers", action="store_true", help="time jaxdeform alone")
    add("--kernels", action="store_true", help="print each of our kernels' time")
    add("--jobs", type=int, help="cases to compile at once; by default, what the machine holds")
    add("--timeout", type=float, default=600, help="seconds to compile a case; a third to time it")
    add("--json", type=pathlib.Path, help="keep every figure here, and skip the cases that it has")
    add("--commit", help="to record with the figures, in a copy that git does not know")
    add("--write", action="store_true", help="update benchmarks/results and the docs")
    return parser


def _plan(arguments: argparse.Namespace) -> Plan:
    if (arguments.jobs is not None and arguments.jobs < 1) or arguments.timeout <= 0:
        raise ValueError("--jobs and --timeout must be positive")
    if arguments.capability and not re.fullmatch(r"\d+\.\d", arguments.capability):
        raise ValueError(f"--capability must look like 8.0, but it is {arguments.capability}")
    if arguments.all and (arguments.capability or arguments.route or arguments.no_peers):
        raise ValueError("--all takes the place of --capability, --route and --no-peers")
    named = arguments.op or (catalog.CASES if arguments.all or arguments.case else ["summary"])
    if arguments.case and not arguments.op and not arguments.all:
        named = [
            op
            for op in named
            if op not in ("between", "routes", "first_steps", *catalog.VARIATIONS)
        ]
    ops = [op for name in named for op in (catalog.EACH_OP if name == "summary" else [name])]
    if arguments.all:
        dtypes = arguments.dtype or catalog.DTYPES
        plan = {t: p for t, p in catalog.PUBLISHED.items() if t.op in ops and t.dtype in dtypes}
    else:
        plan = {
            Task(op, case, dtype, arguments.capability, arguments.route): not arguments.no_peers
            for dtype in arguments.dtype or ["bfloat16"]
            for op in ops
            for case in catalog.CASES[op]
            if not (needs := catalog.package(case)) or (installed(needs) and not arguments.no_peers)
        }
    if arguments.case:
        plan = {task: p for task, p in plan.items() if catalog.stem(task.case) in arguments.case}
    if not plan:
        raise ValueError("none of these ops has any of these cases")
    if arguments.write and plan.keys().isdisjoint(catalog.PUBLISHED):
        raise ValueError("--write has nothing to do, since the docs publish none of these cases")
    return plan


def _setting(commit: str | None) -> Setting:
    if (backend := jax.default_backend()) != "gpu":
        raise ValueError(f"the benchmark needs an NVIDIA GPU, but JAX runs on {backend}")
    packages = filter(installed, ("jax", "flax", *published.PEER_PACKAGES))
    versions = {package: importlib.metadata.version(package) for package in packages}
    for module in filter(installed, published.OWN_PEERS.values()):
        distribution, *_ = importlib.metadata.packages_distributions()[module]
        versions[module] = importlib.metadata.version(distribution)
    return Setting(
        jax.devices()[0].device_kind, versions, commit or source.commit(), source.digest()
    )


def _default_jobs() -> int:
    """A case compiles on several threads, and autotunes in the GPU's memory."""
    memory = jax.devices()[0].memory_stats()["bytes_limit"]
    return max(1, min(len(os.sched_getaffinity(0)) * 3 // 4, int(memory / _BYTES_A_JOB)))


def _refuse_others(path: pathlib.Path, kept: Records, setting: Setting | None) -> None:
    """A run goes on only with the same code, and measures only on the same card and versions."""
    digest = source.digest()
    for theirs in (record.setting for record in kept.values()):
        if theirs.source != digest:
            raise ValueError(f"{path} has figures from other code. Remove it, or name another.")
        if setting and dataclasses.replace(theirs, commit=setting.commit) != setting:
            raise ValueError(f"{path} has figures from {theirs}, not from {setting}.")


def _measure(plan: Plan, jobs: int, setting: Setting, arguments: argparse.Namespace) -> Records:
    """Cases that found the GPU's memory full get a second try, among fewer."""
    done: Records = {}
    crowded_out: Plan = {}
    began = time.perf_counter()
    preload = ["benchmarks.cases.catalog", *(["torch"] if any(plan.values()) else [])]
    queue = list(plan.items())
    outcomes = workers.side_by_side(catalog.measure, queue, jobs, arguments.timeout, preload)
    with contextlib.closing(outcomes):
        for count, outcome in enumerate(outcomes, 1):
            task, peers = outcome.task
            if not outcome.failure:
                done[task] = Record(task, peers, setting, outcome.value)
                if arguments.json:
                    records.append(arguments.json, done[task])
            elif jobs > 1 and measure.is_out_of_memory(outcome.failure):
                crowded_out[task] = peers
            progress = f"{count}/{len(plan)} at {time.perf_counter() - began:.0f} s"
            cost = f"{outcome.seconds_beside:.0f} s, and {outcome.seconds_alone:.1f} s alone"
            failure = f" FAILED\n{outcome.failure}" if outcome.failure else ""
            print(f"{progress}: {task} ({cost}){failure}", file=sys.stderr, flush=True)
    if crowded_out:
        done |= _measure(crowded_out, max(1, jobs // 4), setting, arguments)
    return done


def main(command: list[str] | None = None) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU's memory is shared
    os.environ.setdefault("CUDA_CACHE_DISABLE", "1")  # a paused process could hold its file lock
    parser = _parser()
    arguments = parser.parse_args(command)
    try:
        plan, path = _plan(arguments), arguments.json
        kept = records.read([path] if path and path.exists() else [])
        missing = {t: p for t, p in plan.items() if t not in kept or p > kept[t].with_peers}
        setting = _setting(arguments.commit) if missing else None
        _refuse_others(path, kept, setting)
        for task in plan if arguments.write else ():
            fresh = setting and task in missing and Record(task, plan[task], setting, {})
            published.require_peers(fresh or kept[task])
    except ValueError as error:
        parser.error(str(error))
    done = {task: kept[task] for task in plan if task not in missing}
    if setting:
        done |= _measure(missing, arguments.jobs or _default_jobs(), setting, arguments)
    done = {task: done[task] for task in plan if task in done}

    print(tables.everything(published.with_separate_runs(done), arguments.kernels))
    if arguments.write:
        published.update(done)
        pages.write()
    if failed := [task for task in plan if task not in done]:
        sys.exit("\nThese cases failed, and are left out:" + "".join(f"\n  {t}" for t in failed))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # which ends the workers
    main()
