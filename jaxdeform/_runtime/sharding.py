"""Runs a function that is independent along some leading axes on each device's own shard of them.

A kernel is opaque to XLA, which would otherwise gather a sharded batch onto every device.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax._src import config, dispatch
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Function = Callable[..., Sequence[Array]]
MeshAxes = list[tuple[str, ...]]  # the mesh axes of each leading axis


def needs_devices(primitive: Primitive) -> None:
    """Has JAX tell a primitive's lowering its devices, as `custom_partitioning` requires."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def spans_devices(ctx: Any) -> bool:
    """Whether a lowering is for several devices, and not already for one shard of them."""
    return len(getattr(ctx.module_context.axis_context, "device_assignment", None) or ()) > 1


def by_device_count(*arrays: Array, one: Function, several: Function) -> Sequence[Array]:
    """Calls `one` in a program for one device, or one shard, and otherwise `several`.

    Tracing cannot tell which it will be. Lowering can, and XLA then drops the other branch.
    """

    def either(*arrays: Array) -> Sequence[Array]:
        return lax.cond(_several_p.bind(), several, one, *arrays)

    # So that a backward pass has the constant too, and not a residual, which XLA would not fold.
    return jax.checkpoint(either, prevent_cse=False)(*arrays)


def _lower_several(ctx: Any) -> Any:
    return [
        mlir.ir_constant(np.bool_(getattr(ctx.module_context.axis_context, "num_devices", 1) > 1))
    ]


_several_p = Primitive("jaxdeform_several_devices")
_several_p.def_impl(lambda: np.False_)
_several_p.def_abstract_eval(lambda: ShapedArray((), np.bool_))
mlir.register_lowering(_several_p, _lower_several)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """For tracing on plain arrays, whatever mesh or `shard_map` the caller is in."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), config._check_vma(False):
        yield


def vary_together(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, makes parameters vary as the batch does, so JAX sums their gradients."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [lax.pcast(a, m, to="varying") if m else a for a, m in zip(arrays, missing, strict=True)]


def replicated(array: Array) -> Array:
    """On an explicit mesh, a sharded parameter could clash with the batch it is added to."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def left_to_xla(function: Function, arrays: Sequence[Array], leading: int) -> list[Array]:
    """Calls `function` with any explicit mesh made automatic. Results follow the first's batch."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    if not (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)):
        return list(function(*arrays))
    batch = PartitionSpec(*jax.typeof(arrays[0]).sharding.spec[:leading])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=batch)(
            *arrays
        )


@dataclasses.dataclass(frozen=True)
class Shardable:
    """`inputs` and `outputs` say how many of the leading axes each array has.

    The first input has them all. An output that lacks some is summed over them.
    """

    function: Function
    inputs: Sequence[int]
    outputs: Sequence[int]

    def on_explicit_mesh(self, *arrays: Array) -> Sequence[Array]:
        """For arrays whose types say how they are sharded."""
        mesh = jax.sharding.get_abstract_mesh()
        spec = self._spec(mesh, list(map(jax.typeof, arrays)))
        in_specs = _prefixes(spec, self.inputs)
        return jax.shard_map(
            self._on_shard(spec),
            in_specs=tuple(in_specs),
            out_specs=_prefixes(spec, self.outputs),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*jax.sharding.reshard(list(arrays), in_specs))

    def on_automatic_mesh(self, *arrays: Array) -> Sequence[Array]:
        """For arrays whose sharding only XLA knows. It calls back once it has decided."""

        def partition(mesh: Any, arguments: Any, _: Any) -> Any:
            spec = self._spec(mesh, arguments)
            outputs, inputs = (
                [NamedSharding(mesh, prefix) for prefix in _prefixes(spec, counts)]
                for counts in (self.outputs, self.inputs)
            )
            return mesh, self._on_shard(spec), outputs, tuple(inputs)

        ins = _factors("in", self.inputs, arrays)
        outs = _factors("out", self.outputs, jax.eval_shape(self.function, *arrays))
        whole = tuple(name for names in ins + outs for name in names if not name.startswith("lead"))
        rule = SdyShardingRule(
            tuple(ArrayMapping(*names) for names in ins),
            tuple(ArrayMapping(*names) for names in outs),
            need_replication_factors=whole,
        )
        partitioned = custom_partitioning(lambda *arrays: list(self.function(*arrays)))
        partitioned.def_partition(partition, sharding_rule=rule)
        return partitioned(*arrays)

    def _spec(self, mesh: Any, arrays: Sequence[Any]) -> MeshAxes:
        """That of the input which is sharded most."""
        leading = self.inputs[0]
        full = [array for array, count in zip(arrays, self.inputs, strict=True) if count == leading]
        specs = [_leading_spec(mesh, array, leading) for array in full]
        return max(specs, key=lambda spec: sum(map(len, spec)))

    def _on_shard(self, spec: MeshAxes) -> Function:
        def on_shard(*shards: Array) -> list[Array]:
            summed = [sum(spec[count:], ()) for count in self.outputs]
            partials = zip(self.function(*shards), summed, strict=True)
            return [lax.psum(addend, axes) if axes else addend for addend, axes in partials]

        return on_shard


def _leading_spec(mesh: Any, array: Any, leading: int) -> MeshAxes:
    """An axis that its devices do not divide counts as whole, since its shards would be padded."""
    entries = [*getattr(array.sharding, "spec", ()), *[None] * leading][:leading]
    spec = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]
    return [
        () if size % math.prod(mesh.shape[name] for name in names) else names
        for size, names in zip(array.shape, spec, strict=False)
    ]


def _prefixes(spec: MeshAxes, counts: Sequence[int]) -> list[PartitionSpec]:
    return [PartitionSpec(*(names or None for names in spec[:count])) for count in counts]


def _factors(prefix: str, counts: Sequence[int], arrays: Sequence[Any]) -> list[list[str]]:
    """A name for every axis, as in an einsum. Only the leading axes share theirs."""
    return [
        [f"lead{axis}" if axis < count else f"{prefix}{i}_{axis}" for axis in range(array.ndim)]
        for i, (count, array) in enumerate(zip(counts, arrays, strict=True))
    ]
