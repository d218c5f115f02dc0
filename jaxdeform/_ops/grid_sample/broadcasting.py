"""Samples with batch axes of size one, without copying the image or the grid along them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._runtime.call import call
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec, widen
from jaxdeform._runtime.queries import Queries, QueryOp
from jaxdeform._sampling.resample import Resample


def sample(op: Resample, implementation: Any, x: Array, grid: Array) -> Array:
    batch_axes = x.ndim - op.sampler.rank - 1
    images, grids, first = x.shape[:batch_axes], grid.shape[:batch_axes], (0,) * batch_axes
    if images == grids:
        return call(op, implementation, batch_axes, x, grid)[0]
    if all(size == 1 for size in images):
        return call(Broadcast(op, image=True), implementation, batch_axes, grid, x[first])[0]
    if all(size == 1 for size in grids):
        shared = widen(grid[first])  # whose gradient is a sum
        return call(Broadcast(op, image=False), implementation, batch_axes, x, shared)[0]

    # Neither is shared by the whole batch, but one is once the other axes are mapped over.
    varying = [axis for axis, size in enumerate(images) if size != 1]
    axis = next((axis for axis in varying if grids[axis] != 1), varying[0])
    in_axes, grid = ((axis, None), grid.squeeze(axis)) if grids[axis] == 1 else (axis, grid)
    return jax.vmap(lambda *rest: sample(op, implementation, *rest), in_axes, axis)(x, grid)


def copied(batch_axes: int, *arrays: Array) -> list[Array]:
    """For `splat`, whose kernels share no operand. A copy is wide, since its gradient is a sum."""
    batch = lax.broadcast_shapes(*(array.shape[:batch_axes] for array in arrays))
    shapes = ((*batch, *array.shape[batch_axes:]) for array in arrays)
    return [
        array if array.shape == shape else jnp.broadcast_to(widen(array), shape)
        for array, shape in zip(arrays, shapes, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Broadcast(QueryOp):
    """Operands are a batch of grids and then one `image`, or a batch of images and one grid."""

    op: Resample
    image: bool

    parameters = (1,)
    gathers = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.op.name

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [(int(self.image),)] if self.op.linear else []

    def queries(self, *operands: Array) -> Queries:
        return self.op.queries(*self._reorder(operands))

    def values_on_cpu(self, batch_axes: int, *operands: Array) -> list[Array]:
        def values(*one: Array) -> Queries:
            return self.op.values(*self._reorder(one))

        return self.values_by(values, batch_axes, *operands)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Any:
        operands = jax.eval_shape(self._batches, *operands)
        return self.op.select(operands, self._reorder(wanted), device)

    def forward(self, config: Any, *operands: Array) -> Sequence[Array]:
        return self.op.forward(config, *self._batches(*operands))

    def backward(
        self,
        config: Any,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> Sequence[Array | None]:
        batches = self._batches(*operands)
        dx, dgrid, _ = self.op.backward(config, self._reorder(wanted), batches, cotangents)
        batched, shared = self._reorder([dx, dgrid])
        return batched, None if shared is None else widen(shared).sum(0)

    def _batches(self, batched: Array, shared: Array) -> list[Array]:
        """The grids of one image are one long grid."""
        return [shared[None], batched[None]] if self.image else [batched, shared[None]]

    def _reorder(self, pair: Sequence[Any]) -> Sequence[Any]:
        """To the image's and then the grid's, or back."""
        return pair[::-1] if self.image else pair
