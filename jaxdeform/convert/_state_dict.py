"""A state dict under new names, whose entries are read when needed. Every error names a key."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdeform._shapes.forms import from_tensor

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

# What `DataParallel` and `torch.compile` add to the keys of the modules that they wrap.
WRAPPERS = r"(?:module\.|_orig_mod\.)*"
WHY_WRAPPED = "DataParallel adds 'module.' to keys, and torch.compile adds '_orig_mod.'."


class StateDict:
    def __init__(self, state_dict: Mapping[str, Any], rename: Rename) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                "state_dict must map names to arrays, as module.state_dict() does, but it is a "
                f"{type(state_dict).__name__}."
            )
        self._state_dict = state_dict
        self.originals: dict[Any, Any] = {}  # for each key, what the state dict itself calls it
        new_name = _renamer(rename)
        for original in state_dict:
            key = new_name(original) if isinstance(original, str) else original
            if key is None and original is not None:
                continue
            if isinstance(original, str) and not isinstance(key, str):
                raise TypeError(f"rename must give a string or None, but gave {key!r}.")
            if self.originals.setdefault(key, original) != original:
                raise ValueError(
                    f"rename gives both {self.originals[key]!r} and {original!r} the name {key!r}."
                )
        self.names = [key for key in self.originals if isinstance(key, str)]

    def __contains__(self, key: str) -> bool:
        return key in self.originals

    def label(self, key: Any) -> str:
        original = self.originals.get(key, key)
        return repr(key) if original == key else f"{key!r} (renamed from {original!r})"

    def fetch(self, key: str) -> Any:
        """An entry, as something with a shape. The mapping may be a file, which this reads."""
        with self._naming(key):
            value = self._state_dict[self.originals[key]]
            return value if hasattr(value, "shape") else np.asarray(value)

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


def _renamer(rename: Rename) -> Callable[[str], str | None]:
    if callable(rename):
        return rename
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(old, str) and old.strip(".") and isinstance(new, str | None)
        for old, new in rename.items()
    ):
        raise TypeError(
            "rename must be a function of a key, or map parts of keys to new ones, as "
            f"{{'backbone.body': 'backbone', 'fc': None}} does, but it is {rename!r}."
        )
    if not rename:
        return str
    # With a dot after every name, a match is a run of whole names. The longest is tried first.
    table = {_dotted(old): new and _dotted(new) for old, new in rename.items()}
    runs = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])(?:{runs})")

    def new_name(key: str) -> str | None:
        if any(table[run] is None for run in pattern.findall(f"{key}.")):
            return None
        return pattern.sub(lambda run: table[run[0]] or "", f"{key}.").removesuffix(".")

    return new_name


def _dotted(names: str) -> str:
    return "".join(f"{name}." for name in names.split(".") if name)


def some(keys: Iterable[Any], most: int = 12) -> str:
    names = list(map(repr, keys))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "no keys"
