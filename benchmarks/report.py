"""Turns results into Markdown tables, and puts those in the docs."""

import pathlib
import re
import statistics
from collections.abc import Mapping, Sequence

from benchmarks import steps
from benchmarks.measure import Result

PAGE = pathlib.Path(__file__).parent.parent / "docs" / "benchmarks.md"


def table(cases: Mapping[str, Mapping[str, Result]]) -> str:
    """A row for each case. Every cell is forward / forward + backward."""
    names = list(dict.fromkeys(name for results in cases.values() for name in results))
    names.sort(key=lambda name: name == "copy floor")
    rows = [["case", *names, "speed-up", "scratch MB", "best peer's"], ["---"] * (len(names) + 4)]
    ratios = []
    for case, results in cases.items():
        ours = results["jaxdeform"]
        peers = [result for result in results.values() if result.role == "peer"]
        row = [case, *(_pair(results[n].microseconds) if n in results else "" for n in names)]
        if not peers:
            rows.append([*row, "", _megabytes(ours), ""])
            continue
        best = [min(peer.microseconds[i] for peer in peers) for i in (0, 1)]
        ratios.append([theirs / mine for theirs, mine in zip(best, ours.microseconds, strict=True)])
        fastest = min(peers, key=lambda peer: peer.microseconds[1])
        rows.append([*row, _pair(ratios[-1], "{:.2f}x"), _megabytes(ours), _megabytes(fastest)])
    if ratios:
        means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
        rows.append(["geometric mean", *[""] * len(names), _pair(means, "**{:.2f}x**"), "", ""])
    return _markdown(rows)


def summary(cases: Mapping[str, Mapping[str, Result]]) -> str:
    """`table` for cases of different ops, with the fastest of each one's peers alone."""
    rows = [["case", "jaxdeform", "best peer", "which", "speed-up"], ["---"] * 5]
    for case, results in cases.items():
        ours = results["jaxdeform"].microseconds
        peers = {name: r.microseconds for name, r in results.items() if r.role == "peer"}
        if not peers:
            rows.append([case, _pair(ours), "", "", ""])
            continue
        best, names = zip(*(min((t[i], n) for n, t in peers.items()) for i in (0, 1)), strict=True)
        ratios = _pair([theirs / mine for theirs, mine in zip(best, ours, strict=True)], "{:.2f}x")
        rows.append([case, _pair(ours), _pair(best), " / ".join(dict.fromkeys(names)), ratios])
    return _markdown(rows)


def training(cases: Mapping[str, Mapping[str, steps.Result]]) -> str:
    rows = [["model", "implementation", "device ms", "wall-clock ms", "peak MB"], ["---"] * 5]
    for case, results in cases.items():
        for name, result in results.items():
            times = result.device_milliseconds, result.wall_milliseconds
            rows.append(
                [case, name, *map("{:.1f}".format, times), f"{result.peak_bytes / 1e6:.0f}"]
            )
    return _markdown(rows)


def variations(cases: Mapping[str, Mapping[str, Result]]) -> str:
    """A row for each case and a column for each variation, of forward + backward."""
    grid: dict[str, dict[str, Result]] = {}
    for name, results in cases.items():
        case, variation = name.split(": ")
        grid.setdefault(case, {})[variation] = results["jaxdeform"]
    header = ["case", *next(iter(grid.values())), "worst / usual", "scratch MB, usual / most"]
    rows = [header, ["---"] * len(header)]
    for case, row in grid.items():
        times = [result.microseconds[1] for result in row.values()]
        scratch = [result.scratch_bytes[1] / 1e6 for result in row.values()]
        summary = [f"{max(times) / times[0]:.1f}x", _pair([scratch[0], max(scratch)])]
        rows.append([case, *(f"{time:.0f}" for time in times), *summary])
    return _markdown(rows)


def kernels(result: Result) -> str:
    return ", ".join(f"{name.split('_mosaic')[0][:24]} {time:.0f}" for name, time in result.kernels)


def markers() -> list[str]:
    """The key of each table on the page."""
    return re.findall(r"<!-- end (.*) -->", PAGE.read_text())


def read(key: str) -> str:
    """What stands between the page's two markers for `key`."""
    return _find(key)[1].strip()


def write(key: str, text: str) -> None:
    found = _find(key)
    PAGE.write_text(f"{found.string[: found.start(1)]}\n{text}\n{found.string[found.end(1) :]}")


def _find(key: str) -> re.Match[str]:
    start, end = f"<!-- {key} -->", f"<!-- end {key} -->"
    if found := re.search(f"(?s){start}(.*){end}", PAGE.read_text()):
        return found
    raise ValueError(f"{PAGE} has no place for this table. Add {start} and {end} to it.")


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def _pair(values: Sequence[float], form: str = "{:.0f}") -> str:
    return " / ".join(map(form.format, values))


def _megabytes(result: Result) -> str:
    return _pair([size / 1e6 for size in result.scratch_bytes])
