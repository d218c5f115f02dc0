"""What did not fit between a model and a state dict, and the message that lists it."""

import difflib
import heapq
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxdeform._shapes.indexing import Shape
from jaxdeform.convert._state_dict import WHY_WRAPPED, WRAPPERS, StateDict


class Mismatches(NamedTuple):
    """Keys, after `rename`. `misshapen` gives each one's shape, and the shape that was needed."""

    missing: list[str]
    unused: list[str]
    misshapen: dict[str, tuple[Shape, Shape]]


def describe(mismatches: Mismatches, state_dict: StateDict) -> list[str]:
    """A line for every key, under a heading for each kind."""
    missing, unused, misshapen = mismatches
    names = [key for key in unused if isinstance(key, str)]
    for_missing, for_unused = _nearest(missing, names), _nearest(names, missing)
    sections = {
        "Missing": [f"{key!r}{for_missing[key]}" for key in missing],
        "Unused": [state_dict.label(key) + for_unused.get(key, "") for key in unused],
        "Misshapen": [
            f"{state_dict.label(key)} has shape {found}, but the model needs {needed}"
            for key, (found, needed) in misshapen.items()
        ],
    }
    lines = []
    for title, rows in sections.items():
        if rows:
            lines += [f"{title} ({len(rows)}):", *(f"  {row}" for row in rows)]
    return lines


def hints(mismatches: Mismatches, state_dict: StateDict) -> Iterator[str]:
    """The usual causes that these keys point to."""
    missing, unused = set(mismatches.missing), [k for k in mismatches.unused if isinstance(k, str)]
    wrappers = re.compile(rf"(?<![^.]){WRAPPERS}")
    if any(wrappers.sub("", key) in missing for key in unused):
        yield f"{WHY_WRAPPED} Try rename={{'module': '', '_orig_mod': ''}}."
    if missing and (nests := sorted({"state_dict", "model", "params", "params_ema"} & {*unused})):
        yield f"If the weights are under {nests[0]!r}, pass that entry."
    for key in mismatches.missing:
        if key.endswith("bias") and key.removesuffix("bias") + "weight" in state_dict:
            yield "Where the original has no bias, build the layer with use_bias=False."
            break
    if any(re.search(r"(^|\.)offset\.weight$", key) for key in missing):
        yield (
            "For a DeformConv whose predictor has a name of its own, rename that to the layer's "
            '"offset". For one without a predictor, pass source="torchvision".'
        )


def _nearest(keys: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """For each key, a remark that names the most similar of `others`, if any is similar."""
    # Shared runs of three letters pick a few for difflib, which is slow on thousands of keys.
    runs = {key: {key[i : i + 3] for i in range(len(key))} for key in [*keys, *others]}

    def remark(key: str) -> str:
        few = heapq.nsmallest(8, others, key=lambda other: len(runs[key] ^ runs[other]))
        best = difflib.get_close_matches(key, few, n=1, cutoff=0.5)
        return f"; nearest: {best[0]!r}" if best else ""

    return {key: remark(key) for key in keys}
