"""Which entries of a state dict each variable of a model is made from."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdeform._layers.deform_conv import DeformConv
from jaxdeform.convert._flax_layers import ATTENTION, packed_attention, parameter
from jaxdeform.convert._model import Module, Variable, is_flax
from jaxdeform.convert._padding import pads_unlike_torch
from jaxdeform.convert._sources import SOURCES
from jaxdeform.convert._sources.base import Has, Source
from jaxdeform.convert._sources.convolutions import with_mask_scale
from jaxdeform.convert._state_dict import StateDict, some
from jaxdeform.convert._weights import Path, Weight, Weights, nested, qualified


class Plan:
    """Walks the model. Of the state dict it needs only the keys.

    Attributes:
      variables: each variable with its weight, or one weight for each name if it is tied.
      buffers: the values that these keys must have, if they are there.
      layers: by name, each layer that has sources, and the one that it is read from, if any.
    """

    def __init__(
        self, model: Module, state_dict: StateDict, source: str | None, mask_scale: float | None
    ) -> None:
        self._state_dict, self._source, self._mask_scale = state_dict, source, mask_scale
        self._at: dict[Path, Variable] = {}
        self._padded: dict[Path, str] = {}  # the layers that pad as torch cannot
        self._masked: dict[str, float] = {}  # those whose keys do not tell their mask's scale
        self.buffers: dict[str, np.ndarray] = {}
        self.layers: dict[str, tuple[Any, Source | None]] = {}
        self.variables: dict[Variable, list[Weight]] = {}
        self._weights = nested("", self._module(model, (), ""))
        for path, weight in self._weights.items():
            self.variables.setdefault(self._at[path], []).append(weight)

    def refusals(self, allow_same_padding: bool) -> Iterator[str]:
        """Why the model would not give the original's output, even where every key fits."""
        if not allow_same_padding and (padded := self._loaded_and_padded()):
            yield (
                f'The padding of {_layers(padded)} is "SAME", which at that window and stride is '
                "no padding that torch has. Write it as a number: the original's `padding`, or for "
                "a ConvTranspose, `size - 1 - padding`. If the original pads as TensorFlow does, "
                "pass allow_same_padding=True."
            )
        guessed = [name for name, scale in self._masked.items() if scale == DeformConv.mask_scale]
        if self._mask_scale is None and guessed:
            yield (
                f"The keys of {_layers(guessed)} do not tell the original's mask. Pass "
                "mask_scale=1.0 if it is a plain sigmoid, or mask_scale=2.0 if it is twice that."
            )
        if self._mask_scale is not None and not self._masked:
            yield (
                "mask_scale is for a modulated DeformConv whose predictor is renamed to `offset`, "
                "but there is none. Every other source has a scale of its own."
            )

    def _module(self, module: Module, path: Path, name: str) -> Weights:
        """`name` is the module's in the state dict."""
        has = functools.partial(self._has, name)
        weights: Weights = {}
        readers: dict[str, str] = {}
        for steps, names, child in module.children:
            part = next((each for each in names if has(f"{each}.")), names[0])
            if isinstance(child, Variable):
                self._at[*path, *steps] = child
                found: Weights = {(): parameter(module.layer, part, np.shape(child.old))}
            else:
                inner = qualified(name, part) if part else name
                found = self._module(child, (*path, *steps), inner)
                found = nested(part, found) if part else found
            for key in (key for weight in found.values() for key in weight.entries):
                if readers.setdefault(key, part) != part:
                    raise ValueError(
                        f"Both {readers[key]!r} and {part!r} would be filled from "
                        f"{qualified(name, key)!r}. If a DeformConv gets its offsets from another "
                        'layer, pass source="torchvision".'
                    )
            weights |= {(*steps, *rest): weight for rest, weight in found.items()}
        if pads_unlike_torch(module.layer):
            self._padded[path] = name
        return self._arranged(module.layer, name, weights, has)

    def _arranged(self, layer: Any, name: str, weights: Weights, has: Has) -> Weights:
        if is_flax(layer, *ATTENTION) and has("in_proj_weight", "q_proj_weight"):
            return packed_attention(weights, kernels_too=has("in_proj_weight"))
        if is_flax(layer, "WeightNorm") and has(""):
            raise ValueError(
                f"Flax's WeightNorm, in {_layers([name])}, would normalise the loaded weight "
                "again. Use the plain layer: torch's weight_norm is folded into its kernel."
            )
        source = self._source_of(layer, name, has)
        if source is None:
            return weights
        self.buffers |= {qualified(name, key): a for key, a in source.buffers(layer).items()}
        if source.hides_mask_scale(layer, has):
            self._masked[name] = layer.mask_scale
            weights = with_mask_scale(self._mask_scale or layer.mask_scale, layer, weights)
        try:
            return source.arrange(layer, source.adapt(layer, weights), has)
        except ValueError as error:
            raise ValueError(f"In {name or 'the model'}: {error}") from error

    def _source_of(self, layer: Any, name: str, has: Has) -> Source | None:
        fit = {key: s for key in SOURCES for s in SOURCES[key] if isinstance(layer, s.layer)}
        if not fit:
            return None
        found = [key for key, source in fit.items() if not source.mark or has(source.mark)]
        found = [self._source] if self._source in fit else found
        if len(found) > 1:
            raise ValueError(
                f"The keys of {name or 'the model'} fit {' and '.join(map(repr, found))}. Pass one "
                "of them as source."
            )
        self.layers[name] = layer, fit[found[0]] if found else None
        return self.layers[name][1]

    def _has(self, module: str, *stems: str) -> bool:
        return any(self._state_dict.has(qualified(module, stem)) for stem in stems)

    def _loaded_and_padded(self) -> list[str]:
        """A layer stands for its predictor, whose padding it sets."""
        names: dict[str, None] = {}
        for path, weight in self._weights.items():
            if any(key in self._state_dict for key in weight.entries):
                around = (path[:n] for n in range(len(path)) if path[:n] in self._padded)
                if (outermost := next(around, None)) is not None:
                    names[self._padded[outermost]] = None
        return list(names)


def _layers(names: list[str]) -> str:
    return "the model" if names == [""] else some(names)
