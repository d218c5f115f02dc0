"""The primitive that stands for one pass of an op: forward, backward or tangent.

It stays opaque until it is lowered. Only then is the device known, so a CPU never traces a kernel.
Until then its leading axes stay separate, which keeps their sharding in its types: `vmap` adds an
axis and reshapes nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import xla
from jax.sharding import PartitionSpec

from jaxdeform._mosaic.buffers import own_buffers
from jaxdeform._runtime import sharding
from jaxdeform._runtime.chunks import in_chunks
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Kernels, Op, Spec, widen
from jaxdeform._shapes.indexing import total


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Launch:
    """One pass of an op. After the operands, a backward pass takes the outputs' cotangents, and a
    tangent pass the tangents of the operands that are `moving`.

    Every array starts with `mapped_axes`, along which the calls are independent. All but the
    parameters and their gradients go on with `batch_axes`.
    """

    op: Op
    kernels: Kernels | None  # None allows XLA where the kernels cannot run
    batch_axes: int
    mapped_axes: int = 0
    wanted: tuple[bool, ...] | None = None  # in a backward pass, whose gradients to return
    moving: tuple[bool, ...] | None = None  # in a tangent pass

    def __call__(self, *arrays: Array) -> list[Array]:
        return launch_p.bind(*arrays, launch=self)

    @property
    def forward(self) -> "Launch":
        return dataclasses.replace(self, wanted=None, moving=None)

    @property
    def marked(self) -> list[int]:
        """The positions of the operands that are `wanted`, or `moving`."""
        return [i for i, mark in enumerate(self.wanted or self.moving or ()) if mark]

    def is_parameter(self, position: int) -> bool:
        """Whether an input is a parameter, or the tangent of one."""
        if self.wanted and position >= len(self.wanted):
            return False
        if self.moving and position >= len(self.moving):
            position = self.marked[position - len(self.moving)]
        return position in self.op.parameters

    def config(self, arrays: Sequence[Any], device: Device) -> Any:
        """The route for inputs of these types, with their batch axes made one."""
        kernels = self.kernels or Kernels()
        wanted = self.wanted or self.moving or (True,) * len(arrays)

        def spec(position: int) -> Spec:
            shape = arrays[position].shape[self.mapped_axes :]
            if not self.is_parameter(position):
                shape = math.prod(shape[: self.batch_axes]), *shape[self.batch_axes :]
            return Spec(shape, arrays[position].dtype)

        operands = list(map(spec, range(len(wanted))))
        device = dataclasses.replace(kernels.device or device, forced=kernels.route)
        return kernels.config or self.op.select(operands, wanted, device)

    def on_xla(self, *arrays: Array) -> list[Array]:
        function = self._xla_forward if self == self.forward else self._xla_derivative
        return self._mapped(function)(*arrays)

    def on_cpu(self, *arrays: Array) -> list[Array]:
        """`on_xla`, for a lowering: JAX has by then taken all the derivatives that it will."""
        if self != self.forward:
            return self.on_xla(*arrays)
        return self._mapped(functools.partial(self.op.values_on_cpu, self.batch_axes))(*arrays)

    def on_kernels(self, device: Device, *arrays: Array) -> list[Array]:
        unmapped = dataclasses.replace(self, mapped_axes=0)

        def run(arrays: Sequence[Array]) -> list[Array]:
            return own_buffers(unmapped.on_batch(device, *own_buffers(arrays)))

        if not self.mapped_axes:
            return run(arrays)
        mapped = arrays[0].shape[: self.mapped_axes]
        results = lax.map(run, [lax.collapse(array, 0, self.mapped_axes) for array in arrays])
        return [result.reshape(*mapped, *result.shape[1:]) for result in results]

    def on_batch(self, device: Device, *arrays: Array) -> list[Array]:
        """The kernels, for a launch with no mapped axes, on as many examples as they can index."""
        if self.moving:
            return self._tangents(device, *arrays)
        batch = arrays[0].shape[: self.batch_axes]
        examples = {
            i: array.reshape(math.prod(batch), *array.shape[len(batch) :])
            for i, array in enumerate(arrays)
            if not self.is_parameter(i)
        }

        def run(_: Any, chunk: dict[int, Array]) -> tuple[dict[int, Any], dict[int, Any]]:
            inputs = [chunk.get(i, array) for i, array in enumerate(arrays)]
            config = dataclasses.replace(self, batch_axes=1).config(inputs, device)
            if not self.wanted:
                return dict(enumerate(self.op.forward(config, *inputs))), {}
            count = len(self.wanted)
            gradients = self.op.backward(config, self.wanted, inputs[:count], inputs[count:])
            return (
                {i: gradients[i] for i in self.marked if not self.is_parameter(i)},
                {i: gradients[i] for i in self.marked if self.is_parameter(i)},
            )

        types = self.result_types(*map(jax.typeof, arrays))
        outputs = [] if self.wanted else types
        largest = max(a.size for a in (*examples.values(), *outputs)) // math.prod(batch)
        most = (self.kernels or Kernels()).max_elements // largest
        joined, summed = in_chunks(run, examples, 0, max(most, 1))
        results = [result for _, result in sorted((joined | summed).items())]
        return [r.reshape(t.shape).astype(t.dtype) for r, t in zip(results, types, strict=True)]

    def result_types(self, *avals: Any) -> list[Any]:
        if self.wanted:
            return [avals[i].update(weak_type=False) for i in self.marked]
        operands = [ShapedArray(a.shape, a.dtype) for a in avals[: len(self.moving or avals)]]
        blanks = self._mapped(self.op.over_batch(self.op.blanks, self.batch_axes))
        with sharding.without_mesh():
            outputs = jax.eval_shape(blanks, *operands)
        first, leading = avals[0], self.mapped_axes + self.batch_axes
        batch = first.sharding.update(spec=PartitionSpec(*first.sharding.spec[:leading]))
        return [
            first.update(shape=out.shape, dtype=out.dtype, weak_type=False, sharding=batch)
            for out in outputs
        ]

    def shardable(self, inputs: int, outputs: int) -> sharding.Shardable:
        def leading(is_parameter: bool) -> int:
            return self.mapped_axes + (0 if is_parameter else self.batch_axes)

        given = map(self.is_parameter, range(inputs))
        returned = map(self.is_parameter, self.marked) if self.wanted else [False] * outputs
        return sharding.Shardable(self, list(map(leading, given)), list(map(leading, returned)))

    def _mapped(self, function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
        for _ in range(self.mapped_axes):
            function = jax.vmap(function)
        return function

    def _xla_forward(self, *operands: Array) -> list[Array]:
        return self.op.on_xla(self.batch_axes, *operands)

    def _xla_derivative(self, *arrays: Array) -> list[Array]:
        count = len(self.wanted or self.moving or ())
        forward, chosen = restrict(self._xla_forward, arrays[:count], self.marked)
        if self.moving:
            return jax.jvp(forward, chosen, list(arrays[count:]))[1]
        return list(jax.vjp(forward, *chosen)[1](list(arrays[count:])))

    def _tangents(self, device: Device, *arrays: Array) -> list[Array]:
        """The forward kernels for each operand that the op is linear in, and XLA for the rest."""
        operands = arrays[: len(self.moving or ())]
        tangents = dict(zip(self.marked, arrays[len(operands) :], strict=True))
        terms = []
        for together in self.op.linear:
            if tangents.keys() & together:
                changes = {i: tangents.pop(i, jnp.zeros_like(operands[i])) for i in together}
                changed = (changes.get(i, operand) for i, operand in enumerate(operands))
                terms.append(own_buffers(self.forward.on_batch(device, *changed)))
        if tangents:
            rest = dataclasses.replace(
                self, moving=tuple(i in tangents for i in range(len(operands)))
            )
            terms.append(rest.on_xla(*operands, *tangents.values()))
        return [
            total(map(widen, partials)).astype(partials[0].dtype)
            for partials in zip(*terms, strict=True)
        ]


def restrict(
    function: Callable[..., Any], arguments: Sequence[Array], positions: Sequence[int]
) -> tuple[Callable[..., Any], list[Array]]:
    """`function` of only the arguments at these positions, and those arguments."""

    def restricted(*chosen: Array) -> Any:
        changed = dict(zip(positions, chosen, strict=True))
        return function(*(changed.get(i, argument) for i, argument in enumerate(arguments)))

    return restricted, [arguments[i] for i in positions]


launch_p = Primitive("jaxdeform_launch")
launch_p.multiple_results = True
launch_p.def_impl(functools.partial(xla.apply_primitive, launch_p))
launch_p.def_abstract_eval(lambda *avals, launch: launch.result_types(*avals))
