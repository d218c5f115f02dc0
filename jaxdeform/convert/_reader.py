"""The variables' new values, from the entries that a plan names."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdeform.convert._mismatches import Mismatches
from jaxdeform.convert._model import Variable, placed_like
from jaxdeform.convert._state_dict import StateDict
from jaxdeform.convert._weights import Weight


class Reader:
    """Makes the variables' new values, and notes what is wrong in place of stopping at it."""

    def __init__(self, state_dict: StateDict) -> None:
        self._state_dict = state_dict
        self._wanted: set[str] = set()
        self._missing: set[str] = set()
        self._misshapen: dict[str, Any] = {}
        self.errors: dict[str, None] = {}

    def value(self, variable: Variable, weights: list[Weight]) -> Array | None:
        """A tied variable needs only one of its names, since safetensors stores only one."""
        old = variable.old
        dtype = old.dtype if hasattr(old, "dtype") else jnp.result_type(old)
        whole = [w for w in weights if all(key in self._state_dict for key in w.entries)]
        self._wanted.update(
            stored for w in weights for key in w.entries for stored in self._state_dict.stored(key)
        )
        arrays = [self._read(weight, dtype) for weight in whole or weights[:1]]
        found = [array for array in arrays if array is not None]
        if len(found) < len(arrays):
            return None
        if not all(np.array_equal(array, found[0], equal_nan=True) for array in found[1:]):
            keys = " and ".join(self._state_dict.label(key) for w in whole for key in w.entries)
            self.errors[f"The model ties {keys}, but their values differ."] = None
        return placed_like(old, found[0].astype(dtype))

    def check_buffer(self, key: str, expected: np.ndarray) -> None:
        if key in self._state_dict:
            self._wanted.add(key)
            found = self._read(Weight({key: expected.shape}), expected.dtype)
            # The limit allows for a checkpoint in bfloat16.
            if found is not None and not np.allclose(found, expected, rtol=1e-2):
                self.errors[
                    f"{self._state_dict.label(key)} holds {found.round(3).tolist()}, but the "
                    f"layer's fields give {expected.round(3).tolist()}."
                ] = None

    def mismatches(self) -> Mismatches:
        unused = [
            key
            for key in self._state_dict.originals
            if key not in self._wanted and str(key).rpartition(".")[2] != "num_batches_tracked"
        ]
        return Mismatches(sorted(self._missing), unused, self._misshapen)

    def _read(self, weight: Weight, dtype: Any) -> np.ndarray | None:
        arrays = []
        for key, shape in weight.entries.items():
            if key not in self._state_dict:
                self._missing.add(key)
                continue
            try:
                value = self._state_dict.fetch(key)
                if tuple(np.shape(value)) != shape:
                    self._misshapen[key] = tuple(np.shape(value)), shape
                elif jnp.issubdtype(dtype, jnp.floating):
                    arrays.append(self._state_dict.floats(key, value))
                else:
                    arrays.append(self._state_dict.exactly(key, value, dtype))
            except ValueError as error:
                self.errors[str(error)] = None
        return weight.convert(*arrays) if len(arrays) == len(weight.entries) else None
