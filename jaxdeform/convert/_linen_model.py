"""A linen model's modules and weights, which show only while it is being initialised."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import empty_node, flatten_dict, unflatten_dict
from jax import Array

from jaxdeform._shapes.indexing import Shape
from jaxdeform.convert._flax_layers import is_known
from jaxdeform.convert._model import Child, Module, Variable, placed_like, steps_of
from jaxdeform.convert._state_dict import some
from jaxdeform.convert._weights import Path

Init = Callable[[], Mapping[str, Any]]

_NOT_WEIGHTS = "intermediates", "cache", "perturbations"


class LinenModel:
    """A variable's place is its collection, then its module's path, and then its own name."""

    def __init__(self, init: Init) -> None:
        if isinstance(init, nn.Module) or not callable(init):
            raise TypeError(
                "init must be a function without arguments, such as "
                f"`lambda: model.init(key, x)`, but it is a {type(init)}."
            )
        self._init = init
        self._modules: dict[Path, list[nn.Module]] = {}  # a transform gives a path several
        self._seen: dict[Path, list[Shape]] = {}  # each variable, as its own module has it
        self._abstract = self._trace()
        weights = {place: v for place, v in self._abstract.items() if _is_weight(place[0], v)}
        self._check(weights)
        self.root = self._module((), [Variable(p, *jax.tree.leaves(v)) for p, v in weights.items()])

    def filled(self, values: dict[Variable, Array]) -> dict[str, Any]:
        """All of the variables, in their boxes. `init` computes only those that are not given."""
        arrays = {variable.place: [value] for variable, value in values.items()}
        rest = [p for p, v in self._abstract.items() if p not in arrays and jax.tree.leaves(v)]

        def fresh() -> dict[Path, list[Array]]:
            variables = _flat(self._init())
            return {place: jax.tree.leaves(variables[place]) for place in rest}

        for place, new in (jax.jit(fresh)() if rest else {}).items():
            arrays[place] = list(map(placed_like, jax.tree.leaves(self._abstract[place]), new))
        boxes = {place: jax.tree.structure(value) for place, value in self._abstract.items()}
        return unflatten_dict({p: jax.tree.unflatten(boxes[p], arrays.get(p, [])) for p in boxes})

    def _trace(self) -> dict[Path, Any]:
        """JAX does not run what it has traced before, and then no module shows."""
        init = self._init
        with nn.intercept_methods(self._watch):
            # A new function is always traced, but it would hide the shardings of a jitted one.
            is_jitted = isinstance(init, jax.stages.Wrapped)
            abstract = _flat(jax.eval_shape(init if is_jitted else lambda: init()))
            if any(_is_weight(p[0], v) and p not in self._seen for p, v in abstract.items()):
                with jax.disable_jit():
                    jax.eval_shape(lambda: init())
        return abstract

    def _watch(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result, module = method(*args, **kwargs), context.module
        if module.scope is not None and module.is_initializing():
            self._modules.setdefault(module.path, []).append(module)
            for collection, entries in module.variables.items():
                for name, value in entries.items():
                    if not isinstance(value, Mapping):
                        self._seen.setdefault((collection, *module.path, name), _shapes(value))
        return result

    def _check(self, weights: dict[Path, Any]) -> None:
        if odd := [p for p, v in weights.items() if p not in self._seen or len(_shapes(v)) > 1]:
            raise ValueError(
                f"No module made {_labels(odd)} as an array of its own. init must call one "
                "model's init, and return the variables in the places that they have there."
            )
        if stacked := [p for p, value in weights.items() if _shapes(value) != self._seen[p]]:
            raise ValueError(
                f"A transform such as nn.scan or nn.vmap stacks {_labels(stacked)}, while torch "
                "keeps each layer apart. Load the model with a plain loop in its place, and stack "
                "the layers' variables with jax.tree.map and jnp.stack."
            )

    def _module(self, path: Path, variables: list[Variable]) -> Module:
        """`variables` are all that lie under `path`."""
        modules = self._modules.get(path, [])
        children, inner = [], dict[str, list[Variable]]()
        for variable in variables:
            collection, (name, *rest) = variable.place[0], variable.place[len(path) + 1 :]
            if rest:
                inner.setdefault(name, []).append(variable)
            else:
                children.append(Child((name, collection), (name,), variable))
        listed = _listed(modules)
        for name, under in inner.items():
            names = listed.get(name, name), *_numbered(name)
            children.append(Child((name,), names, self._module((*path, name), under)))
        return Module(next(filter(is_known, modules), None), children)


def _flat(variables: Any) -> dict[Path, Any]:
    if not isinstance(variables, Mapping):
        raise TypeError(
            f'init must return the variables, as {{"params": ...}}, but gave a {type(variables)}.'
        )
    flat = flatten_dict(dict(variables), keep_empty_nodes=True)
    return {place: {} if value is empty_node else value for place, value in flat.items()}


def _is_weight(collection: str, value: Any) -> bool:
    is_sown = isinstance(value, tuple) and collection != "params"
    return bool(_shapes(value)) and collection not in _NOT_WEIGHTS and not is_sown


def _shapes(value: Any) -> list[Shape]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(value)]


def _labels(places: Iterable[Path]) -> str:
    return some("/".join(map(str, place)) for place in places)


def _listed(parents: list[nn.Module]) -> dict[str, str]:
    """torch's names for the modules in lists and dicts: linen's `blocks_0` is its `blocks.0`."""
    names = {}
    for parent in {id(parent): parent for parent in parents}.values():
        for attribute, value in vars(parent).items():
            for path, node in jax.tree.leaves_with_path(value):
                if isinstance(node, nn.Module):
                    steps = attribute, *steps_of(path)
                    # torch numbers a Sequential's layers directly under its name.
                    numbered = isinstance(parent, nn.Sequential) and attribute == "layers"
                    names["_".join(steps)] = ".".join(steps[1:] if numbered else steps)
    return names


def _numbered(name: str) -> list[str]:
    """A name, and then with ever more of its last numbers as indices: `up_0.1` and `up.0.1`.

    A loop in a compact method names its modules as linen does those of a list.
    """
    stem, _, last = name.rpartition("_")
    stems = _numbered(stem) if stem and last.isdigit() else []
    return [name, *(f"{each}.{last}" for each in stems)]
