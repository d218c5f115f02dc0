"""One module's entries in a state dict, from whose shapes `from_torch` works out a layer."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxdeform._shapes.indexing import Shape
from jaxdeform.convert._state_dict import WHY_WRAPPED, WRAPPERS, StateDict, some
from jaxdeform.convert._weights import Weight, qualified

Fields = dict[str, Any]


class Checkpoint:
    def __init__(self, state_dict: StateDict, module: str, advice: Callable[[], str]) -> None:
        """`advice` says which source the keys are nearest to, when they do not fit."""
        self._advice = advice
        self._state_dict, self._module = state_dict, module
        self._prefix = qualified(self._module, "")
        names = [name for name in state_dict.names if name.startswith(self._prefix)]
        self._keys = [name.removeprefix(self._prefix) for name in names]
        self._loaded: dict[str, Any] = {}
        # A key that is no string is under no prefix, but it is part of the whole.
        self._unread = state_dict.originals.keys() & (names if module else state_dict.originals)
        if not self._keys:
            raise ValueError(
                f"No key of state_dict starts with {self._prefix!r}.{self._wrapper_hint()} It has "
                f"{some(state_dict.originals)}."
            )

    def has(self, *stems: str) -> bool:
        """Whether any key starts with one of these."""
        return any(key.startswith(stems) for key in self._keys)

    def shape(self, key: str, *axes: int) -> Shape:
        """The shape of an entry, which must have one of these numbers of axes."""
        shape = tuple(np.shape(self._entry(key)))
        if len(shape) not in axes or 0 in shape:
            counts = " or ".join(map(str, axes))
            raise self.misshapen(key, f"it should have {counts} axes, none of them empty")
        return shape

    def array(self, key: str, shape: Shape) -> np.ndarray:
        value = self._entry(key)
        if tuple(np.shape(value)) != shape:
            raise self.misshapen(key, f"the layer needs {shape}")
        self._unread -= set(self._state_dict.stored(self._name(key)))
        return self._state_dict.floats(self._name(key), value)

    def read(self, weight: Weight) -> np.ndarray:
        return weight.convert(*(self.array(key, shape) for key, shape in weight.entries.items()))

    def leave(self, stem: str) -> None:
        """Leaves the keys that start with `stem` to another layer."""
        self._unread -= {self._name(key) for key in self._keys if key.startswith(stem)}

    def settle(
        self, key: str, fits: Callable[..., bool], fields: Fields, **choices: Iterable[Any]
    ) -> Fields:
        """The one combination of `choices` that `fits` an entry. `fields` fix some of them."""
        given = {name: fields[name] for name in choices if name in fields}
        values = [[given[name]] if name in given else choices[name] for name in choices]
        combinations = (dict(zip(choices, v, strict=True)) for v in itertools.product(*values))
        found = [combination for combination in combinations if fits(**combination)]
        if not found:
            tried = [
                f"{name}={given[name]!r}" if name in given else f"any {name}" for name in choices
            ]
            raise self.misshapen(key, f"that does not fit a layer with {', '.join(tried)}")
        if open_ := [name for name in choices if any(c[name] != found[0][name] for c in found)]:
            raise self.misshapen(
                key,
                f"that leaves {' and '.join(open_)} open: both {found[0]} and {found[-1]} fit. "
                "Pass the model's own values as fields",
            )
        return found[0]

    def check_all_read(self) -> None:
        if self._unread:
            unread = some(sorted(self._unread, key=str))
            raise ValueError(f"The layer has no place for {unread}. {self._advice()}".rstrip())

    def described(self, key: str) -> str:
        shape = tuple(np.shape(self._entry(key)))
        return f"{self._state_dict.label(self._name(key))} has shape {shape}"

    def misshapen(self, key: str, reason: str) -> ValueError:
        return ValueError(f"{self.described(key)}, but {reason}.")

    def _name(self, key: str) -> str:
        return qualified(self._module, key)

    def _entry(self, key: str) -> Any:
        """Fetches an entry once, and only when it is needed: the mapping may be a lazy file."""
        if self._name(key) not in self._state_dict:
            raise ValueError(
                f"{self._name(key)!r} is missing. Are source and prefix right?"
                f"{self._wrapper_hint()} Under the prefix, state_dict has {some(self._keys)}. "
                f"{self._advice()}".rstrip()
            )
        if key not in self._loaded:
            self._loaded[key] = self._state_dict.fetch(self._name(key))
        return self._loaded[key]

    def _wrapper_hint(self) -> str:
        """Suggests a prefix that the keys do have, and that differs from ours only by wrappers."""
        stems = re.findall(r"[^.]*\.", self._prefix)
        stems = [re.escape(stem) for stem in stems if not re.fullmatch(WRAPPERS, stem)]
        pattern = re.compile(WRAPPERS.join(["", *stems, ""]))
        found = [match[0] for match in map(pattern.match, self._state_dict.names) if match]
        if not found or self._prefix in found:
            return ""
        return f" Try prefix={found[0].removesuffix('.')!r}: {WHY_WRAPPED}"
