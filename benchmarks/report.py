"""Turns results into Markdown tables, and puts those in the docs."""

import pathlib
import re
import statistics
from collections.abc import Mapping, Sequence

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


def write(key: str, text: str) -> None:
    """Replaces what stands between the page's two markers for `key`."""
    start, end = f"<!-- {key} -->", f"<!-- end {key} -->"
    page, found = re.subn(
        f"(?s){start}.*{end}", lambda _: f"{start}\n{text}\n{end}", PAGE.read_text()
    )
    if not found:
        raise ValueError(f"{PAGE} has no place for this table. Add {start} and {end} to it.")
    PAGE.write_text(page)


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def _pair(values: Sequence[float], form: str = "{:.0f}") -> str:
    return " / ".join(map(form.format, values))


def _megabytes(result: Result) -> str:
    return _pair([size / 1e6 for size in result.scratch_bytes])
