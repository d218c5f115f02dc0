"""What did not fit between a model and a state dict, and the lines that show it."""

import difflib
import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxdeform._shapes.indexing import Shape
from jaxdeform.convert._state_dict import StateDict

_SHOWN = 8  # of each kind


class Mismatches(NamedTuple):
    """Keys, after `rename`. `misshapen` gives each one's shape, and the shape that was needed."""

    missing: list[str]
    unused: list[str]
    misshapen: dict[str, tuple[Shape, Shape]]


def describe(mismatches: Mismatches, state_dict: StateDict) -> list[str]:
    """A few keys of each kind, under a heading that counts them all."""
    missing, unused, misshapen = mismatches
    names = [key for key in unused if isinstance(key, str)]

    def shapes(key: str) -> str:
        found, needed = misshapen[key]
        return f"{state_dict.label(key)} has shape {found}, but the model needs {needed}"

    sections = {
        "Missing": (missing, lambda key: repr(key) + _nearest(key, names)),
        "Unused": (unused, lambda key: state_dict.label(key) + _nearest(str(key), missing)),
        "Misshapen": (list(misshapen), shapes),
    }
    lines = []
    for title, (keys, row) in sections.items():
        if keys:
            lines += [f"{title} ({len(keys)}):", *(f"  {line}" for line in few(keys, row))]
    return lines


def few(items: Sequence[Any], line: Callable[[Any], str] = str) -> list[str]:
    """A line for each of the first few, and one that counts the rest."""
    rest = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return [*map(line, items[:_SHOWN]), *rest]


def _nearest(key: str, others: Sequence[str]) -> str:
    """A remark that names the most similar of `others`, if any is similar."""

    def runs(name: str) -> set[str]:
        return {name[i : i + 3] for i in range(len(name))}

    # Shared runs of three letters pick some for difflib, which is slow on thousands of keys.
    own = runs(key)
    likely = heapq.nsmallest(8, others, key=lambda other: len(own ^ runs(other)))
    best = difflib.get_close_matches(key, likely, n=1, cutoff=0.5)
    return f"; nearest: {best[0]!r}" if best else ""
