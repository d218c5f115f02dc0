"""The figures behind the docs: a file for each op in `results`, with the current run only."""

import dataclasses
import pathlib

from benchmarks.cases import catalog
from benchmarks.harness import records
from benchmarks.harness.records import Record, Records

FOLDER = pathlib.Path(__file__).parents[1] / "results"
# Peers that the benchmark cannot run. Each line's `source` says where its figures came from.
SEPARATE_RUNS = FOLDER / "separate_runs.jsonl"
ON_CPU = FOLDER / "cpu.jsonl"
PEER_PACKAGES = "torch", "torchvision", "deformops", "fla-core"
OWN_PEERS = {"map_coordinates": "cupy", "assign": "torch_linear_assignment"}  # modules, for one op


def read() -> Records:
    """In the order of `catalog.PUBLISHED`."""
    kept = records.read(path for op in catalog.CASES if (path := _file(op)).exists())
    return {task: kept[task] for task in catalog.PUBLISHED if task in kept}


def update(new: Records) -> None:
    """Takes those of `new` that the docs publish, in place of the same tasks' old figures."""
    new = {task: record for task, record in new.items() if task in catalog.PUBLISHED}
    for record in new.values():
        require_peers(record)
    kept = read() | new
    for op in {task.op for task in new}:
        tasks = [task for task in catalog.PUBLISHED if task.op == op and task in kept]
        _file(op).write_text("".join(kept[task].line() for task in tasks))


def read_on_cpu() -> Records:
    return records.read([ON_CPU] if ON_CPU.exists() else [])


def update_on_cpu(record: Record) -> None:
    kept = read_on_cpu() | {record.task: record}
    ON_CPU.write_text("".join(kept[task].line() for task in catalog.ON_CPU if task in kept))


def require_peers(record: Record) -> None:
    """A speed-up that is published is over all of the peers."""
    if catalog.PUBLISHED.get(record.task):
        if not record.with_peers:
            raise ValueError(f"{record.task} cannot be published without its peers")
        needed = *PEER_PACKAGES, *filter(None, [OWN_PEERS.get(record.task.op)])
        if lacking := [name for name in needed if name not in record.setting.versions]:
            raise ValueError(f"{record.task} cannot be published without {' and '.join(lacking)}")


def with_separate_runs(measured: Records) -> Records:
    """Adds those peers to the same case, on the same card, in a dtype of the same width."""
    joined = dict(measured)
    for theirs in records.read([SEPARATE_RUNS]).values():
        for task, record in joined.items():
            if record.with_peers and _conditions(record) == _conditions(theirs):
                joined[task] = dataclasses.replace(record, results=record.results | theirs.results)
    return joined


def _conditions(record: Record) -> tuple[object, ...]:
    return record.task.op, record.task.case, record.task.dtype[-2:], record.setting.card


def _file(op: str) -> pathlib.Path:
    return FOLDER / f"{op}.jsonl"
