"""A state dict under new names, whose entries are read when needed. Every error names a key."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdeform._shapes.forms import from_tensor
from jaxdeform.convert import _weight_norm
from jaxdeform.convert._rename import Rename, renamer

# What `DataParallel` and `torch.compile` add to the keys of the modules that they wrap.
WRAPPERS = r"(?:module\.|_orig_mod\.)*"
WHY_WRAPPED = "DataParallel adds 'module.' to keys, and torch.compile adds '_orig_mod.'."


class StateDict:
    """Beside the two entries of a `weight_norm`, it has the weight that they stand for.

    Attributes:
      originals: for each stored key, what the state dict itself calls it.
      names: the keys that are strings, stored or not.
    """

    def __init__(self, state_dict: Mapping[str, Any], rename: Rename) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                "state_dict must map names to arrays, as module.state_dict() does, but it is a "
                f"{type(state_dict).__name__}."
            )
        self._state_dict = state_dict
        self.originals: dict[Any, Any] = {}
        self._shares: dict[str, tuple[int, int]] = {}  # which part of its entry, and of how many
        new_names = renamer(rename)
        for original in state_dict:
            keys = new_names(original) if isinstance(original, str) else (original,)
            for number, key in enumerate(keys):
                if key in self.originals:
                    raise ValueError(
                        f"rename gives both {self.originals[key]!r} and {original!r} the name "
                        f"{key!r}."
                    )
                self.originals[key] = original
                if len(keys) > 1:
                    self._shares[key] = number, len(keys)
        stored = dict.fromkeys(key for key in self.originals if isinstance(key, str))
        self._folded = _weight_norm.pairs(stored)
        self.names = [*stored, *self._folded]
        self._sorted = sorted(self.names)

    def __contains__(self, key: str) -> bool:
        return key in self.originals or key in self._folded

    def has(self, stem: str) -> bool:
        """Whether any key starts with `stem`."""
        index = bisect.bisect_left(self._sorted, stem)
        return index < len(self._sorted) and self._sorted[index].startswith(stem)

    def stored(self, key: str) -> tuple[str, ...]:
        """The keys that are used by reading this one."""
        return self._folded.get(key, (key,))

    def label(self, key: Any) -> str:
        if key in self._folded:
            return f"{key!r} (folded from {' and '.join(map(self.label, self._folded[key]))})"
        original = self.originals.get(key, key)
        return repr(key) if original == key else f"{key!r} (renamed from {original!r})"

    def fetch(self, key: str) -> Any:
        """An entry, as something with a shape. The mapping may be a file, which this reads."""
        if key in self._folded:
            arrays = [self.floats(part, self.fetch(part)) for part in self._folded[key]]
            with self._naming(key):
                return _weight_norm.fold(*arrays)
        with self._naming(key):
            value = self._state_dict[self.originals[key]]
            value = value if hasattr(value, "shape") else np.asarray(value)
            return _share(value, *self._shares[key]) if key in self._shares else value

    def floats(self, key: str, value: Any) -> np.ndarray:
        """A fetched entry in float64, which holds every dtype's values."""
        if hasattr(value, "detach"):  # a tensor, which NumPy cannot read in bfloat16 or on a GPU
            self._check_floating(key, value.dtype, value.is_floating_point())
            with self._naming(key):
                return value.detach().cpu().double().numpy().copy()
        value = np.asarray(value)
        self._check_floating(key, value.dtype, jnp.issubdtype(value.dtype, jnp.floating))
        return value.astype(np.float64)

    def exactly(self, key: str, value: Any, dtype: Any) -> np.ndarray:
        """A fetched buffer in `dtype`, such as an integer one, which must hold its values."""
        with self._naming(key):
            value = np.asarray(from_tensor(value))
            array = value.astype(dtype)
        if not np.array_equal(array, value):
            raise ValueError(f"{self.label(key)} has values that the model's {dtype} cannot hold.")
        return array

    def _check_floating(self, key: str, dtype: Any, is_floating: bool) -> None:
        if not is_floating:
            raise ValueError(
                f"{self.label(key)} has dtype {dtype}, but weights must be floating-point. "
                "Dequantise a quantised checkpoint first, and save bfloat16 as float32 for NumPy."
            )

    @contextlib.contextmanager
    def _naming(self, key: str) -> Iterator[None]:
        """Adds the key to an error from the library that holds the entry."""
        try:
            yield
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{self.label(key)} cannot be read: {error}") from error


def _share(value: Any, number: int, count: int) -> Any:
    """One of `count` equal runs of rows."""
    shape = tuple(value.shape)
    if not shape or shape[0] % count:
        raise ValueError(f"rename splits its rows into {count} equal parts, but it is {shape}.")
    rows = shape[0] // count
    return value[number * rows : (number + 1) * rows]


def some(keys: Iterable[Any], most: int = 12) -> str:
    names = list(map(repr, keys))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "no keys"
