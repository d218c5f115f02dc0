"""Turns records into Markdown tables. A pair is forward / forward + backward."""

import statistics
from collections.abc import Iterable, Sequence
from operator import truediv

from benchmarks.cases import catalog
from benchmarks.cases.catalog import DTYPES, Group
from benchmarks.harness.records import (
    ORDINARY,
    OUR_KERNELS,
    OUR_XLA,
    OURS,
    WHOLE_BATCH,
    Records,
    Result,
    Task,
)
from benchmarks.report import speedups
from benchmarks.report.speedups import Clock, compare

ABSENT = "not measured"
_LEVEL = 0.97  # a smaller speed-up is a loss
_MODELS = {
    "resnet-50": "ResNet-50 with DCNv2",
    "detr-6-layers": "Deformable DETR's encoder",
    "convnext-t": "ConvNeXt-T",
    "rtdetr-v2": "RT-DETRv2",
}


def headline(records: Records, shown: Iterable[Group]) -> str:
    """Each group's mean speed-up in bfloat16, with a column for each pass."""
    rows = [["op", "forward", "forward + backward"]]
    for group in shown:
        mean = speedups.mean(records, group.tasks("bfloat16"))
        rows.append([str(group), *([f"{ratio:.2f}x" for ratio in mean] if mean else [ABSENT] * 2)])
    return _markdown(rows)


def over_ordinary(records: Records, group: Group) -> str:
    """What a deformable convolution costs in training, as a multiple of an ordinary one's time."""
    found = [records[task].results if task in records else {} for task in group.tasks("bfloat16")]
    if not all(ORDINARY in results for results in found):
        return f"The cost over an ordinary convolution is {ABSENT}."
    ratios = [results[OURS].device_us[-1] / results[ORDINARY].device_us[-1] for results in found]
    mean = statistics.geometric_mean(ratios)
    return (
        f"In training, `deform_conv` takes {mean:.1f} times as long as an ordinary convolution.\n"
        f"Across those layers, that ranges from {min(ratios):.1f} to {max(ratios):.1f} times."
    )


def groups(records: Records, shown: Iterable[Group]) -> str:
    rows = [["op", *DTYPES, "fastest peers"]]
    for group in shown:
        means = [speedups.mean(records, group.tasks(dtype)) for dtype in DTYPES]
        cells = [_pair(mean, "{:.2f}x") if mean else ABSENT for mean in means]
        peers = _winners(records, catalog.tasks_of([group], DTYPES))
        rows.append([str(group), *cells, ", ".join(dict.fromkeys(p.split(",")[0] for p in peers))])
    return _markdown(rows)


def cases(records: Records, shown: Sequence[Group], *limits: str) -> str:
    """Both dtypes side by side. `limits` name contenders to show beside ours, in bfloat16."""
    header = ["case", "bfloat16", *limits, "speed-up", "float32", "speed-up", "fastest peers"]
    rows = [header]
    for task in catalog.tasks_of(shown):
        both = [task._replace(dtype=dtype) for dtype in DTYPES]
        narrow, wide = (_time_and_ratio(records, each) for each in both)
        bounds = [_times(records, task, name) for name in limits]
        peers = "; ".join(_winners(records, both))
        rows.append([task.case, narrow[0], *bounds, narrow[1], *wide, peers])
    return _markdown(rows)


def speed_ups(records: Records, group: Group) -> str:
    """One dtype's cases, and their mean."""
    tasks = group.tasks("bfloat16")
    rows = [["case", OURS, "speed-up"], *([t.case, *_time_and_ratio(records, t)] for t in tasks)]
    if mean := speedups.mean(records, tasks):
        rows.append(["geometric mean", "", _pair(mean, "**{:.2f}x**")])
    return _markdown(rows)


def between(records: Records) -> str:
    rows = [["case", OURS, OUR_KERNELS, "speed-up", "fastest peers"]]
    for task in catalog.BETWEEN.tasks("bfloat16"):
        ours, ratios = _time_and_ratio(records, task)
        kernels, peers = _times(records, task, OUR_KERNELS), "; ".join(_winners(records, [task]))
        rows.append([task.case, ours, kernels, ratios, peers])
    return _markdown(rows)


def over_xla(records: Records, shown: Iterable[Group]) -> str:
    """Each group's mean speed-up over our XLA definition, and the least of any case and pass."""
    rows = [["op", *DTYPES, "least"]]
    for group in shown:
        means = [speedups.mean(records, group.tasks(dtype), OUR_XLA) for dtype in DTYPES]
        found = (compare(records, task, only=OUR_XLA) for task in catalog.tasks_of([group], DTYPES))
        least = min((min(c.ratios) for c in found if c), default=None)
        cells = [_pair(mean, "{:.2f}x") if mean else ABSENT for mean in means]
        rows.append([str(group), *cells, f"{least:.2f}x" if least else ""])
    return _markdown(rows)


def routes(records: Records, tasks: Iterable[Task]) -> str:
    """A case's first route is its default, and the others are given as multiples of its time."""
    rows = [["case", "default route", "time", "other routes"]]
    for task in tasks:
        if task not in records:
            rows.append([task.case, ABSENT, "", ""])
            continue
        (name, default), *others = records[task].results.items()
        ratios = (
            f"{other} {_pair(map(truediv, result.device_us, default.device_us), '{:.2f}x')}"
            for other, result in others
        )
        rows.append([task.case, name, _pair(default.device_us), "; ".join(ratios)])
    return _markdown(rows)


def first_steps(records: Records, tasks: Iterable[Task]) -> str:
    rows = [["model", "layers", "tracing and lowering", "first step, cold", "with the cache"]]
    for task in tasks:
        if task not in records:
            rows.append([_MODELS[task.case], ABSENT, "", "", ""])
            continue
        for name, result in records[task].results.items():
            rows.append([_MODELS[task.case], name, *(f"{us / 1e6:.1f} s" for us in result.wall_us)])
    return _markdown(rows)


def by_wall_clock(records: Records, tasks: Iterable[Task]) -> str:
    rows = [["op", "case", OURS, "speed-up", "peers"]]
    for task in tasks:
        results = records[task].results.items() if task in records else []
        peers = (f"{n} {_pair(r.wall_us) or 'failed'}" for n, r in results if r.role == "peer")
        ours = _time_and_ratio(records, task, "wall_us")
        rows.append([f"`{task.op}`", task.case, *ours, "; ".join(peers)])
    return _markdown(rows)


def both_clocks(records: Records, tasks: Iterable[Task]) -> str:
    rows = [["case", "device", "speed-up", "wall clock", "speed-up"]]
    for task in tasks:
        device, wall = (_time_and_ratio(records, task, clock) for clock in ("device_us", "wall_us"))
        rows.append([task.case, *device, *wall])
    return _markdown(rows)


def steps(records: Records) -> str:
    """Wall-clock milliseconds of the measured steps: ours, and the best of each framework."""
    rows = [["training step", "dtype", OURS, "Flax on XLA alone", "PyTorch"]]
    for task in (task for task in catalog.FLAX_STEPS if task in records):
        results = _step_results(records, task)
        times = {name: r.wall_us[0] / 1000 for name, r in results.items() if r.wall_us}
        ours = times.pop(OURS, None)
        cells = [f"{ours:.1f} ms" if ours else ABSENT]
        for in_torch in (False, True):
            best = min((t for n, t in times.items() if ("torch" in n) == in_torch), default=None)
            ratio = f" ({best / ours:.2f}x)" if best and ours else ""
            cells.append(f"{best:.1f} ms{ratio}" if best else ABSENT)
        rows.append([_MODELS[task.case], task.dtype, *cells])
    return _markdown(rows)


def steps_in_full(records: Records) -> str:
    rows = [["model", "dtype", "implementation", "wall clock ms", "device ms", "scratch MB"]]
    models = [task._replace(case=catalog.stem(task.case)) for task in records if task.op == "steps"]
    for task in dict.fromkeys(models):
        for name, r in _step_results(records, task).items():
            times = map(_milliseconds, (r.wall_us, r.device_us))
            cells = [*times, _megabytes(r)] if r.wall_us else ["failed", "", ""]
            rows.append([task.case, task.dtype, name, *cells])
    return _markdown(rows)


def variations(records: Records, tasks: Sequence[Task]) -> str:
    """A row for each case and a column for each variation, of forward + backward."""
    names = list(catalog.CASES[tasks[0].op][tasks[0].case].cases)
    rows = [["case", *names, "worst / usual", "scratch MB, usual / most"]]
    for task in tasks:
        if task not in records:
            rows.append([task.case, ABSENT, *[""] * (len(names) + 1)])
            continue
        results = records[task].results.values()
        times = [result.device_us[1] for result in results]
        scratch = [result.memory_bytes[1] / 1e6 for result in results]
        summary = f"{max(times) / times[0]:.1f}x", _pair([scratch[0], max(scratch)])
        rows.append([task.case, *(f"{time:.0f}" for time in times), *summary])
    return _markdown(rows)


def losses(records: Records, tasks: Iterable[Task]) -> str:
    """Each case with a pass that a peer wins, by either clock."""
    rows = [["case", "dtype", "device speed-up", "wall-clock speed-up", "to"]]
    for task in tasks:
        both = [compare(records, task, "device_us"), compare(records, task, "wall_us")]
        results = [pair for c in both if c for pair in zip(c.peers, c.ratios, strict=True)]
        if winners := dict.fromkeys(peer for peer, ratio in results if ratio < _LEVEL):
            name = f"{task.case} as {task.capability}" if task.capability else task.case
            name += ", between other ops" * (task.op == catalog.BETWEEN.op)
            ratios = [_pair(c.ratios, "{:.2f}x") if c else "" for c in both]
            rows.append([name, task.dtype, *ratios, "; ".join(winners)])
    return _markdown(rows) if rows[1:] else "No measured case loses."


def on_cpu(records: Records, tasks: Iterable[Task]) -> str:
    """Wall-clock milliseconds beside the fastest peer's, and then the setting."""
    ratios = "speed-up", "by processor time"
    rows = [["op", "case", "ms", "peer's ms", *ratios, "scratch MB", "at the whole batch"]]
    for task in tasks:
        cells = [ABSENT, *[""] * 5]
        if record := records.get(task):
            ours, against = record.results[OURS], [""] * 3
            if peers := [result for result in record.results.values() if result.role == "peer"]:
                best = _least(peer.wall_us for peer in peers)
                busy = _least(peer.device_us for peer in peers)
                both = map(truediv, best, ours.wall_us), map(truediv, busy, ours.device_us)
                against = [_milliseconds(best), *(_pair(each, "{:.2f}x") for each in both)]
            scratch = map(_megabytes, (ours, record.results[WHOLE_BATCH]))
            cells = [_milliseconds(ours.wall_us), *against, *scratch]
        rows.append([f"`{task.op}`", task.case, *cells])
    return f"{_markdown(rows)}\n\n{settings(records)}"


def failures(records: Records) -> str:
    lines = [
        f"- {task}, {name} ({'timed' if result.device_us else 'not timed'}): "
        f"`{result.failure.replace('`', '')}`"
        for task, record in records.items()
        for name, result in record.results.items()
        if result.failure
    ]
    return "\n".join(["These peers failed:", "", *lines]) if lines else "No peer failed."


def settings(records: Records) -> str:
    found = dict.fromkeys(f"{record.setting}." for record in records.values())
    return "\n".join(found) or "Nothing has been measured."


def everything(records: Records, kernels: bool) -> str:
    """All contenders of a run, with a table for each op, dtype and route."""
    parts = []
    for kind in dict.fromkeys(task._replace(case="") for task in records if task.op != "steps"):
        tasks = [task for task in records if task._replace(case="") == kind]
        layouts = {"routes": routes, "first_steps": first_steps}
        layouts |= {group.op: by_wall_clock for group in catalog.DETECTION}
        layout = variations if kind.op in catalog.VARIATIONS else layouts.get(kind.op, _contenders)
        unit = ", microseconds" * (kind.op != "first_steps")
        parts += [" ".join(str(kind).split()) + unit, layout(records, tasks)]
        if kernels:
            parts += [_kernels(task, records[task].results) for task in tasks]
    if any(task.op == "steps" for task in records):
        parts.append(steps_in_full(records))
    return "\n\n".join([*parts, failures(records), settings(records)])


def _contenders(records: Records, tasks: Sequence[Task]) -> str:
    names = list(dict.fromkeys(name for task in tasks for name in records[task].results))
    rows = [["case", *names, "speed-up", "by the wall clock", "scratch MB"]]
    for task in tasks:
        both = [compare(records, task, "device_us"), compare(records, task, "wall_us")]
        ratios = [_pair(c.ratios, "{:.2f}x") if c else "" for c in both]
        times = [_times(records, task, name) for name in names]
        rows.append([task.case, *times, *ratios, _megabytes(records[task].results[OURS])])
    for group in (group for group in catalog.GROUPS if group.op == tasks[0].op):
        members = [tasks[0]._replace(case=case) for case in group.cases]
        if mean := speedups.mean(records, members):
            rows.append(
                [f"mean of {group}", *[""] * len(names), _pair(mean, "**{:.2f}x**"), "", ""]
            )
    return _markdown(rows)


def _kernels(task: Task, results: dict[str, Result]) -> str:
    kernels = next(iter(results.values())).kernels
    return f"{task.case}: " + ", ".join(f"{n.split('_mosaic')[0][:24]} {t:.0f}" for n, t in kernels)


def _step_results(records: Records, model: Task) -> dict[str, Result]:
    """Of every framework."""
    return {
        name: result
        for task, record in records.items()
        if task._replace(case=catalog.stem(task.case)) == model
        for name, result in record.results.items()
    }


def _winners(records: Records, tasks: Iterable[Task]) -> list[str]:
    found = (compare(records, task) for task in tasks)
    return list(dict.fromkeys(peer for c in found if c for peer in c.peers))


def _time_and_ratio(records: Records, task: Task, clock: Clock = "device_us") -> list[str]:
    found = compare(records, task, clock)
    return [_pair(found.ours), _pair(found.ratios, "{:.2f}x")] if found else [ABSENT, ""]


def _times(records: Records, task: Task, name: str) -> str:
    result = records[task].results.get(name) if task in records else None
    return (_pair(result.device_us) or "failed") if result else ""


def _least(times: Iterable[Sequence[float]]) -> list[float]:
    return [min(each) for each in zip(*times, strict=True)]


def _milliseconds(microseconds: Iterable[float]) -> str:
    return _pair([us / 1000 for us in microseconds], "{:.1f}")


def _megabytes(result: Result) -> str:
    return _pair([size / 1e6 for size in result.memory_bytes])


def _pair(values: Iterable[float], form: str = "{:.0f}") -> str:
    return " / ".join(map(form.format, values))


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)
