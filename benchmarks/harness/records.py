"""What was measured, and the files that keep it: a line of JSON for each task."""

import dataclasses
import json
import pathlib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

# A peer is to be beaten. A limit computes something cheaper, so its result is not checked.
Role = Literal["ours", "peer", "limit"]
OURS = "jaxdeform"  # the default call
OUR_KERNELS = "our kernels"  # beside it, where that takes XLA
OUR_XLA = "our XLA"
ORDINARY = "ordinary convolution"  # the limit of a deformable one
WHOLE_BATCH = "jaxdeform, whole batch"  # on a CPU, where only its scratch is found


class Task(NamedTuple):
    """One case to measure, in one process."""

    op: str
    case: str
    dtype: str
    capability: str | None = None
    route: str | None = None

    def __str__(self) -> str:
        card = f" as {self.capability}" if self.capability else ""
        route = f" by {self.route}" if self.route else ""
        return f"{self.op} {self.case} {self.dtype}{card}{route}"


@dataclasses.dataclass
class Result:
    """One contender's figures. Lists hold forward, then forward + backward; or a whole step."""

    role: Role
    device_us: list[float] = dataclasses.field(default_factory=list)
    wall_us: list[float] = dataclasses.field(default_factory=list)
    memory_bytes: list[int] = dataclasses.field(default_factory=list)
    error: float | None = None  # None if it is unchecked
    failure: str | None = None
    kernels: list[Any] = dataclasses.field(default_factory=list)  # names and times, the last pass


@dataclasses.dataclass(frozen=True)
class Setting:
    card: str
    versions: dict[str, str]
    commit: str | None  # None for figures from a separate run
    source: str  # a digest of jaxdeform's code, or where a separate run's figures came from

    def __str__(self) -> str:
        versions = [f"{package} {version}" for package, version in self.versions.items()]
        return ", ".join([self.card, *versions, f"commit {self.commit}"])


@dataclasses.dataclass
class Record:
    task: Task
    with_peers: bool
    setting: Setting
    results: dict[str, Result]

    def line(self) -> str:
        fields = {
            **self.task._asdict(),
            "with_peers": self.with_peers,
            **dataclasses.asdict(self.setting),
            "results": {name: dataclasses.asdict(result) for name, result in self.results.items()},
        }
        return json.dumps(fields) + "\n"

    @classmethod
    def parse(cls, line: str) -> "Record":
        fields = json.loads(line)
        return cls(
            Task(*map(fields.get, Task._fields)),
            fields["with_peers"],
            Setting(*(fields[field.name] for field in dataclasses.fields(Setting))),
            {name: Result(**result) for name, result in fields["results"].items()},
        )


Records = dict[Task, Record]


def read(paths: Iterable[pathlib.Path]) -> Records:
    """A later line takes the place of an earlier one for the same task."""
    lines = [line for path in paths for line in path.read_text().splitlines()]
    return {record.task: record for record in map(Record.parse, lines)}


def append(path: pathlib.Path, record: Record) -> None:
    with path.open("a") as file:
        file.write(record.line())
