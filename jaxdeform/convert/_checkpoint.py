"""One module's entries in a state dict. Every error names a key."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdeform._shapes.indexing import Shape

Fields = dict[str, Any]


class Checkpoint:
    def __init__(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix.removesuffix(".") + "." if prefix else ""
        self._entries = {
            key.removeprefix(self._prefix): value
            for key, value in state_dict.items()
            if key.startswith(self._prefix)
        }
        self._unread = set(self._entries)
        if not self._entries:
            raise ValueError(
                f"No key of state_dict starts with {self._prefix!r}. It has {_some(state_dict)}."
            )

    def has(self, *stems: str) -> bool:
        """Whether any key starts with one of these."""
        return any(key.startswith(stems) for key in self._entries)

    def shape(self, key: str, axes: int) -> Shape:
        shape = tuple(np.shape(self._entry(key)))
        if len(shape) != axes or 0 in shape:
            raise self.misshapen(key, f"it should have {axes} axes, none of them empty")
        return shape

    def array(self, key: str, shape: Shape) -> np.ndarray:
        """Reads an entry into float64, which holds every dtype's values."""
        value = self._entry(key)
        if tuple(np.shape(value)) != shape:
            raise self.misshapen(key, f"the layer needs {shape}")
        self._unread.discard(key)
        if hasattr(value, "detach"):  # a tensor, which NumPy cannot read in bfloat16 or on a GPU
            value = value.detach().cpu().double().numpy()
        return np.array(value, np.float64)

    def module(self, stem: str, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
        """Flax parameters of these shapes, from the keys `{stem}weight` and `{stem}bias`."""
        params = {}
        for name, shape in shapes.items():
            if name == "kernel":
                *window, inputs, outputs = shape
                weight = self.array(f"{stem}weight", (outputs, inputs, *window))
                params[name] = np.moveaxis(weight, (0, 1), (-1, -2))
            else:
                params[name] = self.array(stem + ("bias" if name == "bias" else "weight"), shape)
        return params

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
            keys = sorted(self._prefix + key for key in self._unread)
            raise ValueError(f"The layer has no place for {_some(keys)}.")

    def misshapen(self, key: str, reason: str) -> ValueError:
        shape = tuple(np.shape(self._entries[key]))
        return ValueError(f"{self._prefix + key!r} has shape {shape}, but {reason}.")

    def _entry(self, key: str) -> Any:
        if key not in self._entries:
            raise ValueError(
                f"{self._prefix + key!r} is missing. Are source and prefix right? Under the "
                f"prefix, state_dict has {_some(self._entries)}."
            )
        return self._entries[key]


def _some(keys: Iterable[str], most: int = 12) -> str:
    names = list(map(repr, keys))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "no keys"
