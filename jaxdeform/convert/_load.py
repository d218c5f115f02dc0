"""A whole NNX model's weights, from a PyTorch state dict."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding

from jaxdeform._shapes import checks
from jaxdeform.convert._mismatches import Mismatches, describe, hints
from jaxdeform.convert._sources import SOURCES, SourceName
from jaxdeform.convert._state_dict import Rename, StateDict
from jaxdeform.convert._weights import Weight

if TYPE_CHECKING:
    from flax import nnx


def load(
    model: "nnx.Module",
    state_dict: Mapping[str, Any],
    *,
    source: SourceName | None = None,
    rename: Rename = None,
    strict: bool = True,
) -> Mismatches:
    """Fills an NNX model, in place, from a PyTorch state dict whose modules have the same names.

    It knows our layers, and Flax's convolutions, linear layers, attention, embeddings and norms.
    Any other variable is copied as it is from the key of its own name. Values take the dtype and
    the sharding of the variables. Fields such as strides and epsilon stay as the model has them:
    where a `DeformConv` has another `mask_scale` than its source, its kernel is scaled to match.

    Args:
      model: an NNX module, which may come from `nnx.eval_shape`.
      state_dict: names, and arrays or tensors in torch's layouts, such as `(F, C, *window)`.
      source: as in `from_torch`, for the layers of its kind. By default each layer's keys tell.
      rename: a function from a key to its new name, or a mapping that replaces whole names within
        keys, such as `{"backbone.body": "backbone", "module": ""}`. None drops the key.
      strict: whether every variable must be filled, and every key used. If not, what fits is
        loaded, and a misshapen key is a warning.

    Returns:
      A named tuple of the keys that were `missing`, `unused` and `misshapen`.

    Raises:
      ValueError: listing every key that does not fit. After any error, the model is as it was.

    Example:
      >>> model = nnx.Sequential(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), nnx.relu)
      >>> state_dict = {"net.0.weight": jnp.array([[1.0, 2.0]]), "net.0.bias": jnp.array([3.0])}
      >>> jd.convert.load(model, state_dict, rename={"net": ""})
      Mismatches(missing=[], unused=[], misshapen={})
      >>> model(jnp.ones(2)).tolist()
      [6.0]
    """
    # Here, so that users of linen never import NNX.
    from jaxdeform.convert._plan import Plan
    from jaxdeform.nnx._flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an NNX module, but it is a {type(model)}. For a linen layer, use "
            "from_torch."
        )
    if source is not None:
        checks.one_of("source", source, list(SOURCES))
    entries = StateDict(state_dict, rename)
    plan, reader = Plan(model, entries.names, source), _Reader(entries)
    values = [(variable, reader.value(variable, weights)) for variable, weights in plan.variables]
    for key, expected in plan.buffers.items():
        reader.check_buffer(key, expected)

    mismatches = reader.mismatches()
    if reader.errors or (strict and any(mismatches)):
        lines = [*describe(mismatches, entries), *hints(mismatches, entries)] if strict else []
        title = "state_dict does not fit the model, which is unchanged."
        raise ValueError("\n".join([title, *reader.errors, *lines]))
    if mismatches.misshapen:
        lines = describe(Mismatches([], [], mismatches.misshapen), entries)
        warnings.warn("\n".join(["Some keys were not loaded.", *lines]), stacklevel=2)
    for variable, value in values:
        if value is not None:
            variable.set_value(value)
    return mismatches


class _Reader:
    """Makes the variables' new values, and notes what is wrong in place of stopping at it."""

    def __init__(self, state_dict: StateDict) -> None:
        self._state_dict = state_dict
        self._wanted: set[str] = set()
        self._missing: set[str] = set()
        self._misshapen: dict[str, Any] = {}
        self.errors: dict[str, None] = {}

    def value(self, variable: "nnx.Variable", weights: list[Weight]) -> Array | None:
        """A tied variable needs only one of its names, since safetensors stores only one."""
        old = variable.get_value()
        dtype = old.dtype if hasattr(old, "dtype") else jnp.result_type(old)
        whole = [w for w in weights if all(key in self._state_dict for key in w.entries)]
        self._wanted.update(key for weight in weights for key in weight.entries)
        arrays = [self._read(weight, dtype) for weight in whole or weights[:1]]
        found = [array for array in arrays if array is not None]
        if len(found) < len(arrays):
            return None
        if not all(np.array_equal(array, found[0], equal_nan=True) for array in found[1:]):
            keys = " and ".join(self._state_dict.label(key) for w in whole for key in w.entries)
            self.errors[f"The model ties {keys}, but their values differ."] = None
        return _placed_like(old, found[0].astype(dtype))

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


def _placed_like(old: Any, array: np.ndarray) -> Array:
    """On the devices that the old value was given, if any. It may be a `ShapeDtypeStruct`."""
    sharding = getattr(old, "sharding", None) if getattr(old, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        sharding = None if sharding.mesh.empty else sharding.spec  # for the current mesh
    return jax.device_put(array, sharding)
