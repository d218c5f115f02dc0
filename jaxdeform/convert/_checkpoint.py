"""One module's entries in a state dict. Every error names a key."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdeform._shapes.indexing import Shape

Fields = dict[str, Any]

# What `DataParallel` and `torch.compile` add to the keys of the modules that they wrap.
_WRAPPERS = r"(?:module\.|_orig_mod\.)*"


class Checkpoint:
    def __init__(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix.removesuffix(".") + "." if prefix else ""
        self._state_dict = state_dict
        self._names = [key for key in state_dict if isinstance(key, str)]
        self._keys = [
            name.removeprefix(self._prefix) for name in self._names if name.startswith(self._prefix)
        ]
        self._loaded: dict[str, Any] = {}
        # A key that is no string is under no prefix, but it is part of the whole.
        self._unread = {self._prefix + key for key in self._keys} if prefix else set(state_dict)
        if not self._keys:
            raise ValueError(
                f"No key of state_dict starts with {self._prefix!r}.{self._wrapper_hint()} It has "
                f"{_some(state_dict)}."
            )

    def has(self, *stems: str) -> bool:
        """Whether any key starts with one of these."""
        return any(key.startswith(stems) for key in self._keys)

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
        self._unread.discard(self._prefix + key)
        if hasattr(value, "detach"):  # a tensor, which NumPy cannot read in bfloat16 or on a GPU
            self._check_floating(key, value.dtype, value.is_floating_point())
            with self._naming(key):
                return value.detach().cpu().double().numpy().copy()
        value = np.asarray(value)
        self._check_floating(key, value.dtype, jnp.issubdtype(value.dtype, jnp.floating))
        return value.astype(np.float64)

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
            raise ValueError(f"The layer has no place for {_some(sorted(self._unread, key=str))}.")

    def misshapen(self, key: str, reason: str) -> ValueError:
        shape = tuple(np.shape(self._entry(key)))
        return ValueError(f"{self._prefix + key!r} has shape {shape}, but {reason}.")

    def _entry(self, key: str) -> Any:
        """Fetches an entry once, and only when it is needed: the mapping may be a lazy file."""
        if key not in self._keys:
            raise ValueError(
                f"{self._prefix + key!r} is missing. Are source and prefix right?"
                f"{self._wrapper_hint()} Under the prefix, state_dict has {_some(self._keys)}."
            )
        if key not in self._loaded:
            with self._naming(key):
                value = self._state_dict[self._prefix + key]
                self._loaded[key] = value if hasattr(value, "shape") else np.asarray(value)
        return self._loaded[key]

    def _check_floating(self, key: str, dtype: Any, is_floating: bool) -> None:
        if not is_floating:
            raise ValueError(
                f"{self._prefix + key!r} has dtype {dtype}, but weights must be floating-point. "
                "Dequantise a quantised checkpoint first, and save bfloat16 as float32 for NumPy."
            )

    @contextlib.contextmanager
    def _naming(self, key: str) -> Iterator[None]:
        """Adds the key to an error from the library that holds the entry."""
        try:
            yield
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{self._prefix + key!r} cannot be read: {error}") from error

    def _wrapper_hint(self) -> str:
        """Suggests a prefix that the keys do have, and that differs from ours only by wrappers."""
        stems = re.findall(r"[^.]*\.", self._prefix)
        stems = [re.escape(stem) for stem in stems if not re.fullmatch(_WRAPPERS, stem)]
        pattern = re.compile(_WRAPPERS.join(["", *stems, ""]))
        found = [match[0] for match in map(pattern.match, self._names) if match]
        if not found or self._prefix in found:
            return ""
        return (
            f" Try prefix={found[0].removesuffix('.')!r}: DataParallel adds 'module.' to keys, and "
            "torch.compile adds '_orig_mod.'."
        )


def _some(keys: Iterable[Any], most: int = 12) -> str:
    names = list(map(repr, keys))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "no keys"
