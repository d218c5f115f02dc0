"""How a Flax parameter is made from entries of a state dict, described before any is read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdeform._shapes.indexing import Shape

Path = tuple[Any, ...]

# A key that starts with this is a sibling's: the rest of it extends the module's own name.
SIBLING = "*"


def qualified(module: str, key: str) -> str:
    """A module's key, as the state dict around the module has it."""
    if key.startswith(SIBLING):
        return module + key.removeprefix(SIBLING)
    return f"{module}.{key}" if module else key


@dataclasses.dataclass(frozen=True)
class Weight:
    """One parameter: the keys that it needs with their shapes, and what to do with their arrays."""

    entries: dict[str, Shape]
    convert: Callable[..., np.ndarray] = np.asarray

    def renamed(self, rename: Callable[[str], str]) -> "Weight":
        return Weight({rename(key): shape for key, shape in self.entries.items()}, self.convert)

    def then(self, function: Callable[[np.ndarray], np.ndarray]) -> "Weight":
        return Weight(self.entries, lambda *arrays: function(self.convert(*arrays)))

    def from_rows(self, rows: np.ndarray, stored: int | None = None) -> "Weight":
        """Takes its outputs from these rows of an entry that has `stored` rows, or just as many."""
        ((key, shape),) = self.entries.items()
        entries = {key: (stored or rows.size, *shape[1:])}
        return Weight(entries, lambda array: self.convert(array[rows.ravel()]))

    def from_parts(self, modules: Mapping[str, int]) -> "Weight":
        """Joins its outputs from several modules, each with so many rows."""
        ((key, shape),) = self.entries.items()
        name = key.rpartition(".")[2]
        entries = {f"{module}.{name}": (rows, *shape[1:]) for module, rows in modules.items()}
        return Weight(entries, lambda *arrays: self.convert(np.concatenate(arrays)))


# A module's parameters, by their paths within it. The keys are relative to the module too.
Weights = dict[Path, Weight]


def standard(name: str, shape: Shape) -> Weight:
    """The parameter of this name and shape in a linear layer, a convolution, a norm or a table."""
    if name == "kernel":
        *window, inputs, outputs = shape
        stored = (outputs, inputs, *window)
        return Weight({"weight": stored}, lambda array: np.moveaxis(array, (0, 1), (-1, -2)))
    keys = {"scale": "weight", "embedding": "weight", "mean": "running_mean", "var": "running_var"}
    return Weight({keys.get(name, name): shape})


def nested(module: str, weights: Weights) -> Weights:
    """The same weights, with their keys under `module`."""
    return {path: w.renamed(lambda key: qualified(module, key)) for path, w in weights.items()}


def moved(weights: Weights, stems: Mapping[str, str]) -> Weights:
    """Replaces the start of each key that starts with one of `stems`."""

    def move(key: str) -> str:
        stem = next((stem for stem in stems if key.startswith(stem)), None)
        return key if stem is None else stems[stem] + key.removeprefix(stem)

    return {path: weight.renamed(move) for path, weight in weights.items()}


def changed(weights: Weights, part: str, change: Callable[..., Weight], *args: Any) -> Weights:
    """Changes the layer's parameter of this name, or each parameter of its sublayer."""
    return {path: change(w, *args) if path[0] == part else w for path, w in weights.items()}
