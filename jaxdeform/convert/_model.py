"""A model's modules and weights, in one form for linen and for NNX."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, get_abstract_mesh

from jaxdeform.convert._weights import Path


@dataclasses.dataclass(eq=False)
class Variable:
    """A weight to fill. One that is tied is the same object under each of its modules."""

    place: Any  # where the framework keeps it
    old: Any  # an array, a number or a `ShapeDtypeStruct`


class Module(NamedTuple):
    layer: Any
    children: list["Child"]


class Child(NamedTuple):
    steps: Path  # from its parent
    names: tuple[str, ...]  # what a state dict may call it, the likeliest first
    part: Module | Variable


def is_flax(layer: Any, *names: str) -> bool:
    """Whether it is one of these classes of linen or of NNX, which this need not import."""
    classes = type(layer).__mro__
    return any(cls.__name__ in names and cls.__module__.startswith("flax.") for cls in classes)


def steps_of(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The indices and keys that lead into nested lists and dicts."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def placed_like(old: Any, array: Any) -> Array:
    """On the devices that the old value was given, if any. It may be a `ShapeDtypeStruct`."""
    sharding = getattr(old, "sharding", None) if getattr(old, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        sharding = None if sharding.mesh.empty else sharding.spec  # for the current mesh
    if sharding is None and isinstance(old, jax.ShapeDtypeStruct) and not get_abstract_mesh().empty:
        sharding = PartitionSpec()  # as a new array is under a mesh
    return jax.device_put(array, sharding)
