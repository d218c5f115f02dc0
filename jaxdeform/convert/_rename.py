"""The new names of a state dict's keys, from `rename` in either of its forms."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

NewName = str | tuple[str, ...] | None
Rename = Mapping[str, NewName] | Callable[[str], NewName] | None

_START = "^"


def renamer(rename: Rename) -> Callable[[str], tuple[str, ...]]:
    """A function from a key to its new names: none if it is dropped, and several if it is split."""
    if callable(rename):
        function = rename
        return lambda key: _names(function(key))
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(old, str) and old.strip(".") and _is_new_name(new) for old, new in rename.items()
    ):
        raise TypeError(
            "rename must be a function of a key, or map parts of keys to new ones, as "
            f"{{'backbone.body': 'backbone', 'fc': None}} does, but it is {rename!r}."
        )
    if not rename:
        return _names
    # With a dot after every name, a match is a run of whole names. The longest is tried first.
    # The start of a key counts as a name too, which is taken out again.
    table = {_dotted(_START): [""]}
    for old, new in rename.items():
        run = f"{_START}.{old[1:]}" if old.startswith(_START) else old
        table[_dotted(run)] = [_dotted(name) for name in _names(new)]
    runs = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])({runs})")

    def new_names(key: str) -> tuple[str, ...]:
        pieces = pattern.split(f"{_START}.{key}.")  # every second one is a match
        choices = [table[piece] if n % 2 else [piece] for n, piece in enumerate(pieces)]
        return tuple("".join(chosen).removesuffix(".") for chosen in itertools.product(*choices))

    return new_names


def _is_new_name(new: Any) -> bool:
    if isinstance(new, tuple):
        return bool(new) and all(isinstance(name, str) for name in new)
    return isinstance(new, str | None)


def _names(new: NewName) -> tuple[str, ...]:
    if not _is_new_name(new):
        raise TypeError(
            f"rename must give a string or None, or a tuple of strings to split, but gave {new!r}."
        )
    return (new,) if isinstance(new, str) else new or ()


def _dotted(names: str) -> str:
    return "".join(f"{name}." for name in names.split(".") if name)
