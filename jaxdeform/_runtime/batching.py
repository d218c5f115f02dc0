"""`vmap` of a launch: the new axis joins the batch if it can, and otherwise is looped over."""

import dataclasses
from typing import Any

from jax.interpreters import batching

from jaxdeform._runtime.launch import Launch, launch_p


def _vmap(axis: Any, arrays: Any, dims: Any, *, launch: Launch) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        results = launch(*arrays)
        return results, [None] * len(results)
    parameters = list(filter(launch.is_parameter, range(len(arrays))))
    # A parameter's gradient sums over the batch, which the new axis therefore must not join.
    joins_batch = not launch.mapped_axes and all(
        dims[i] is None and not (launch.wanted and launch.wanted[i]) for i in parameters
    )
    if joins_batch:
        launch = dataclasses.replace(launch, batch_axes=launch.batch_axes + 1)
    else:
        launch = dataclasses.replace(launch, mapped_axes=launch.mapped_axes + 1)
    arrays = [
        array
        if joins_batch and i in parameters
        else batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        for i, (array, dim) in enumerate(zip(arrays, dims, strict=True))
    ]
    results = launch(*arrays)
    return results, [0] * len(results)


def register() -> None:
    batching.fancy_primitive_batchers[launch_p] = _vmap
