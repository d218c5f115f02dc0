"""The tables, and the tasks whose figures fill them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from benchmarks import (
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
from benchmarks.contenders import Role
from jaxdeform._runtime.device import default_device
from jaxdeform._runtime.op import Kernels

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
CASES = {
    **EACH_OP,
    "between": memory_bound.BETWEEN,
    "shapes": shapes.CASES,
    "steps": steps.CASES,
    **stress.TABLES,
}
_LAYOUTS: dict[str, Callable[[Any], str]] = {
    "shapes": report.summary,
    "summary": report.summary,
    "steps": report.training,
    **dict.fromkeys(stress.TABLES, report.variations),
}
_SHOWN: dict[Any, tuple[Role, ...]] = {report.table: get_args(Role), report.summary: ("peer",)}


class Task(NamedTuple):
    """One case to measure: jaxdeform, and the other contenders that have these `roles`."""

    op: str
    case: str
    dtype: str
    capability: str | None
    roles: tuple[Role, ...]

    def __str__(self) -> str:
        return f"{Table(self.op, self.dtype, self.capability)}, {self.case}"

    def prepare(self) -> Callable[[], Mapping[str, Any]]:
        """Compiles and checks. Call the result to measure."""
        device = default_device()
        kernels = Kernels(device.posing_as(self.capability) if self.capability else device)
        case = CASES[self.op][self.case]
        if self.op == "steps":
            return case.prepare(self.dtype)
        return measure.prepare(case.problem(self.dtype), self.dtype, self.roles, kernels)


@dataclasses.dataclass(frozen=True)
class Table:
    op: str  # or "summary", for every op's cases
    dtype: str
    capability: str | None = None

    def __str__(self) -> str:
        """Also its key in the docs."""
        return f"{self.op} {self.dtype}" + (f" as {self.capability}" if self.capability else "")

    @property
    def layout(self) -> Callable[[Any], str]:
        return _LAYOUTS.get(self.op, report.table)


def published() -> list[Table]:
    return [Table(*key.replace(" as ", " ").split()) for key in report.markers()]


def stem(case: str) -> str:
    """A case's name without its variation."""
    return case.split(":")[0]


def plan(tables: Sequence[Table], cases: Collection[str], peers: bool) -> dict[Table, list[Task]]:
    """Each table's rows, of these `cases` or else of all. A row in two tables is one task."""
    rows = {
        table: [
            (op, case, table.dtype, table.capability)
            for op in (EACH_OP if table.op == "summary" else [table.op])
            for case in CASES[op]
            if not cases or stem(case) in cases
        ]
        for table in tables
    }

    def task(row: tuple[str, str, str, str | None]) -> Task:
        shown = [_SHOWN.get(table.layout, ()) for table in tables if row in rows[table]]
        return Task(*row, max(shown, key=len) if peers else ())

    return {table: list(map(task, rows[table])) for table in tables if rows[table]}
