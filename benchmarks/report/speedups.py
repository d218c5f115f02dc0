"""Our speed over the best peer's, for a case and for a group."""

import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from benchmarks.harness.records import OURS, Records, Task

Clock = Literal["device_us", "wall_us"]


class Comparison(NamedTuple):
    """Each list has an entry for each pass, and each pass has its own best peer."""

    ours: Sequence[float]
    best: Sequence[float]
    peers: Sequence[str]

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for theirs, ours in zip(self.best, self.ours, strict=True)]


def compare(
    records: Records, task: Task, clock: Clock = "device_us", only: str | None = None
) -> Comparison | None:
    """None if ours or the peers were not measured. Another route has the usual one's peers.

    `only` names the one peer that counts.
    """
    if task not in records or OURS not in records[task].results:
        return None
    ours, field = records[task], records[task]
    if not ours.with_peers:
        field = records.get(task._replace(capability=None, route=None), ours)
    peers = {
        name: getattr(r, clock)
        for name, r in field.results.items()
        if r.role == "peer" and only in (None, name)
    }
    if not any(peers.values()):
        return None
    times = getattr(ours.results[OURS], clock)
    best = [min((t[i], name) for name, t in peers.items() if t[i:]) for i in range(len(times))]
    return Comparison(times, [time for time, _ in best], [name for _, name in best])


def mean(records: Records, tasks: Sequence[Task], only: str | None = None) -> list[float] | None:
    """The geometric mean for each pass. None unless every case is there."""
    ratios = [c.ratios for task in tasks if (c := compare(records, task, only=only))]
    if len(ratios) < len(tasks):
        return None
    return [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
