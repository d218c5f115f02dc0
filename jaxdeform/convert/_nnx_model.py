"""An NNX model's modules and weights, and how it takes new values."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform.convert._model import Child, Module, Variable, placed_like, steps_of
from jaxdeform.convert._state_dict import some
from jaxdeform.nnx._flax import nnx

_NOT_WEIGHTS = nnx.RngState, nnx.Intermediate, nnx.Cache, nnx.Perturbation


class NNXModel:
    def __init__(self, model: nnx.Module) -> None:
        if not isinstance(model, nnx.Module):
            raise TypeError(
                f"model must be an NNX module, but it is a {type(model)}. For a linen model, use "
                "load_linen."
            )
        self._model = model
        self._variables: dict[int, Variable] = {}
        self.root = self._module(model, ())

    def fill(self, values: dict[Variable, Array]) -> None:
        """Sets these, and any random state that is abstract. Nothing else may be abstract."""
        loaded = {id(variable.place) for variable in values}
        abstract = {
            ".".join(map(str, path)): node
            for path, node in nnx.iter_graph(self._model)
            if id(node) not in loaded and _is_abstract(node)
        }
        if left := [name for name, node in abstract.items() if not isinstance(node, nnx.RngState)]:
            raise ValueError(
                f"The model would be left with shapes but no values for {some(left)}, which "
                "state_dict does not fill. Build the model without nnx.eval_shape, or set those "
                "first. It is unchanged."
            )
        for variable, value in values.items():
            variable.place.set_value(value)
        for number, state in enumerate(abstract.values()):
            state.set_value(_random_state(state.get_value(), number))

    def _module(self, module: nnx.Module, ancestors: tuple[int, ...]) -> Module:
        """`ancestors` stop a reference to a parent."""
        ancestors, children = (*ancestors, id(module)), []
        for steps, child in _attributes(module):
            # torch numbers a Sequential's layers directly under its name.
            numbered = isinstance(module, nnx.Sequential) and steps == ("layers",)
            names = ("" if numbered else ".".join(steps),)
            if isinstance(child, nnx.Variable):
                variable = self._variables.setdefault(id(child), Variable(child, child.get_value()))
                children.append(Child(steps, names, variable))
            elif id(child) not in ancestors:
                children.append(Child(steps, names, self._module(child, ancestors)))
        return Module(module, children)


def _attributes(module: nnx.Module) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The modules and weights among its attributes, those in lists and dicts too."""

    def is_child(node: Any) -> bool:
        return isinstance(node, nnx.Module | nnx.Variable)

    for name, value in vars(module).items():
        for path, node in jax.tree.leaves_with_path(value, is_child):
            if is_child(node) and not isinstance(node, _NOT_WEIGHTS):
                yield (name, *steps_of(path)), node


def _is_abstract(node: Any) -> bool:
    leaves = jax.tree.leaves(node) if isinstance(node, nnx.Variable) else [node]
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)


def _random_state(old: jax.ShapeDtypeStruct, seed: int) -> Array:
    """A stream's key, or its count. `nnx.eval_shape` keeps nothing of the seed that it had."""
    if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
        return placed_like(old, jax.random.split(jax.random.key(seed, dtype=old.dtype), old.shape))
    return placed_like(old, jnp.zeros(old.shape, old.dtype))
