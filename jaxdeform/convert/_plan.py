"""Which entries of a state dict each variable of an NNX model is made from."""

import bisect
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdeform.convert._flax_layers import packed_attention, parameter
from jaxdeform.convert._sources import SOURCES
from jaxdeform.convert._sources.base import Has, Source
from jaxdeform.convert._weights import Path, Weight, Weights, nested, qualified
from jaxdeform.nnx._flax import nnx

_NOT_WEIGHTS = nnx.RngState, nnx.Intermediate, nnx.Cache, nnx.Perturbation


class Plan:
    """Walks the model. Of the state dict it needs only the keys.

    Attributes:
      variables: each variable with its weight, or one weight for each name if it is tied.
      buffers: the values that these keys must have, if they are there.
    """

    def __init__(self, model: nnx.Module, keys: list[str], source: str | None) -> None:
        self._keys, self._source = sorted(keys), source
        self._at: dict[Path, nnx.Variable] = {}
        self.buffers: dict[str, np.ndarray] = {}
        tied: dict[int, tuple[nnx.Variable, list[Weight]]] = {}
        for path, weight in nested("", self._module(model, (), "", ())).items():
            tied.setdefault(id(self._at[path]), (self._at[path], []))[1].append(weight)
        self.variables = list(tied.values())

    def _module(self, module: Any, path: Path, name: str, ancestors: tuple[int, ...]) -> Weights:
        """`name` is the module's in the state dict. `ancestors` stop a reference to a parent."""
        ancestors = (*ancestors, id(module))
        weights: Weights = {}
        readers: dict[str, str] = {}
        for steps, child in _children(module):
            # torch numbers a Sequential's layers directly under its name.
            numbered = isinstance(module, nnx.Sequential) and steps == ("layers",)
            part = "" if numbered else ".".join(steps)
            found: Weights = {}
            if isinstance(child, nnx.Variable):
                self._at[*path, *steps] = child
                found = {(): parameter(module, part, np.shape(child.get_value()))}
            elif id(child) not in ancestors:
                inner = qualified(name, part) if part else name
                found = self._module(child, (*path, *steps), inner, ancestors)
                found = nested(part, found) if part else found
            for key in (key for weight in found.values() for key in weight.entries):
                if readers.setdefault(key, part) != part:
                    raise ValueError(
                        f"Both {readers[key]!r} and {part!r} would be filled from "
                        f"{qualified(name, key)!r}. If a DeformConv gets its offsets from another "
                        'layer, pass source="torchvision".'
                    )
            weights |= {(*steps, *rest): weight for rest, weight in found.items()}
        return self._arranged(module, name, weights)

    def _arranged(self, module: Any, name: str, weights: Weights) -> Weights:
        def has(*stems: str) -> bool:
            return any(self._has(qualified(name, stem)) for stem in stems)

        if isinstance(module, nnx.MultiHeadAttention) and has("in_proj_weight"):
            return packed_attention(module, weights)
        source = self._source_of(module, name, has)
        if source is None:
            return weights
        self.buffers |= {qualified(name, key): a for key, a in source.buffers(module).items()}
        try:
            return source.arrange(module, source.adapt(module, weights), has)
        except ValueError as error:
            raise ValueError(f"In {name or 'the model'}: {error}") from error

    def _source_of(self, module: Any, name: str, has: Has) -> Source | None:
        fit = {key: s for key in SOURCES for s in SOURCES[key] if isinstance(module, s.layer)}
        if self._source in fit:
            return fit[self._source]
        found = [key for key, source in fit.items() if not source.mark or has(source.mark)]
        if len(found) > 1:
            raise ValueError(
                f"The keys of {name or 'the model'} fit {' and '.join(map(repr, found))}. Pass one "
                "of them as source."
            )
        return fit[found[0]] if found else None

    def _has(self, stem: str) -> bool:
        index = bisect.bisect_left(self._keys, stem)
        return index < len(self._keys) and self._keys[index].startswith(stem)


def _children(module: nnx.Module) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The modules and weights among its attributes, those in lists and dicts too."""

    def is_child(node: Any) -> bool:
        return isinstance(node, nnx.Module | nnx.Variable)

    for name, value in vars(module).items():
        for path, node in jax.tree.leaves_with_path(value, is_child):
            if is_child(node) and not isinstance(node, _NOT_WEIGHTS):
                yield (name, *(jax.tree_util.keystr((key,), simple=True) for key in path)), node
