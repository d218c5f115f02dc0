"""torch's `weight_norm`, which stores a weight as its lengths and its directions."""

import re
from collections.abc import Collection

import numpy as np

# For `nn.utils.weight_norm`, and then for `nn.utils.parametrizations.weight_norm`: the key of the
# lengths, and the end of the directions' key.
_SPELLINGS = {
    re.compile(r"(.*\.|)([^.]+)(_g)"): "_v",
    re.compile(r"(.*\.|)parametrizations\.([^.]+)(\.original0)"): ".original1",
}


def pairs(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each weight that is stored only so, the keys of its lengths and its directions."""
    found = {}
    for pattern, end in _SPELLINGS.items():
        for match in filter(None, map(pattern.fullmatch, keys)):
            weight, directions = match[1] + match[2], match[0].removesuffix(match[3]) + end
            if directions in keys and weight not in keys:
                found[weight] = match[0], directions
    return found


def fold(lengths: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The shape of `lengths` tells the `dim` that was given to torch. For None it has no axes."""
    shape = directions.shape
    by_dim = [tuple(n if a == dim else 1 for a, n in enumerate(shape)) for dim in range(len(shape))]
    if lengths.shape not in [(), *by_dim]:
        raise ValueError(f"weight_norm has no lengths {lengths.shape} for directions {shape}.")
    axes = tuple(a for a, n in enumerate(lengths.shape) if n == 1) if lengths.ndim else None
    return directions * lengths / np.sqrt(np.square(directions).sum(axes, keepdims=True))
