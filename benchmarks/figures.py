"""What has been measured, kept in a file so that a run can go on where it stopped."""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Mapping
from typing import Any

import jaxdeform
from benchmarks import measure, steps
from benchmarks.tables import Task


class Figures:
    """Results by task, all from one source and one setting. Each is a line of JSON in `path`."""

    def __init__(self, path: pathlib.Path | None) -> None:
        self.results: dict[Task, Mapping[str, Any]] = {}
        self.setting = ""
        self._path, self._source = path, _source_digest()
        lines = path.read_text().splitlines() if path and path.exists() else []
        for row in map(json.loads, lines):
            if row["source"] != self._source:
                raise ValueError(f"{path} has figures from other code. Remove it, or name another.")
            self.hold_to(row["setting"])
            task = Task(**row["task"])._replace(roles=tuple(row["task"]["roles"]))
            result = steps.Result if task.op == "steps" else measure.Result
            self.results[task] = {name: result(**r) for name, r in row["results"].items()}

    def hold_to(self, setting: str) -> None:
        """Says which card and versions the next results come from."""
        if self.setting not in ("", setting):
            raise ValueError(f"{self._path} has figures from {self.setting}, not from {setting}.")
        self.setting = setting

    def add(self, task: Task, results: Mapping[str, Any]) -> None:
        self.results[task] = results
        if self._path:
            origin = {"source": self._source, "setting": self.setting}
            row = {"task": task._asdict(), **origin, "results": results}
            with self._path.open("a") as file:
                print(json.dumps(row, default=dataclasses.asdict), file=file)


def _source_digest() -> str:
    files = sorted(pathlib.Path(jaxdeform.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
