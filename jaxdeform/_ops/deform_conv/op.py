"""`deform_conv`'s two passes, on the routes and in the chunks that its `Config` names."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._ops.deform_conv import columns, reference
from jaxdeform._ops.deform_conv.config import ChunkSize, Config, select
from jaxdeform._ops.deform_conv.fused import backward as fused_backward
from jaxdeform._ops.deform_conv.fused import forward as fused_forward
from jaxdeform._ops.deform_conv.fused.layout import ByStep
from jaxdeform._ops.deform_conv.reference import Product
from jaxdeform._runtime.chunks import in_chunks
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.queries import Queries, QueryOp
from jaxdeform._sampling.gather import Gather
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.op import arrange_window
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._sampling.scatter.kernels import scatter


@dataclasses.dataclass(frozen=True)
class DeformConv(QueryOp):
    """Operands are `x`, `offset`, `kernel` and any `mask`."""

    sampler: WindowSampler
    product: Product

    name = "deform_conv"
    parameters = (2,)
    linear = ((0,), (2,), (3,))
    gathers = True

    def queries(self, *operands: Array) -> Queries:
        return reference.deform_conv(self.sampler, self.product, *operands)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        x, points, kernel = jax.eval_shape(self._arrange, *operands)
        return select(self.sampler, self.product, x, points, kernel, wanted, device)

    def forward(self, config: Config, *operands: Array) -> list[Array]:
        (x, points, kernel), route = self._arrange(*operands), config.forward
        if not isinstance(route, Gather):
            return [fused_forward.convolve(route, self.sampler, x, points, kernel)]
        matrix = self.product.matrix(kernel)

        def on_chunk(x: Array, points: Points, _: None) -> tuple[Array, None, None]:
            y = columns.convolve(route, self.sampler, self.product, x, points, matrix)
            return y, None, None

        return [_in_chunks(config.forward_chunk, on_chunk, x, points, None)[0]]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array | None]:
        (x, points, kernel), route = self._arrange(*operands), config.backward
        want_x, want_offset, want_kernel, *want_mask = wanted
        want_points = want_offset or any(want_mask)

        def on_chunk(x: Array, points: Points, dy: Array) -> tuple[Points, Any, Any]:
            layout: Layout
            if isinstance(route, Gather):
                layout = self.product.layout
                dpoints, dkernel, dcolumns = columns.gradients(
                    route,
                    self.sampler,
                    self.product,
                    x,
                    points,
                    kernel,
                    dy,
                    want_points,
                    want_kernel,
                    config.transposes_dy,
                )
            else:
                layout = ByStep(x.shape[-1], route.tiling.slab)
                dpoints, dkernel, dcolumns = fused_backward.gradients(
                    route, self.sampler, x, points, kernel, dy, with_columns=want_x
                )
            if not want_x:
                return dpoints, None, dkernel
            # The chunks of one image are summed.
            like = Spec(x.shape, x.dtype if points.first is None else jnp.float32)
            dx = scatter(config.scatter, like, points, layout, dcolumns)
            return dpoints, dx, dkernel

        dy = cotangents[0].reshape(*points.shape[:2], -1)
        dpoints, dx, dkernel = _in_chunks(config.backward_chunk, on_chunk, x, points, dy)
        return [dx, dpoints.coordinates, dkernel, dpoints.weights]

    def _arrange(
        self, x: Array, offset: Array, kernel: Array, mask: Array | None = None
    ) -> tuple[Array, Points, Array]:
        return *arrange_window(self.sampler, x, offset, mask), kernel


def _in_chunks(
    chunk: ChunkSize,
    function: Callable[[Array, Points, Any], tuple[Any, Any, Any]],
    x: Array,
    points: Points,
    dy: Array | None,
) -> tuple[Any, Any, Any]:
    """Calls `function(x, points, dy)` on each chunk.

    Its three results belong to each query, to each image, and to the whole batch.
    """

    def on_images(_: Any, arrays: tuple[Array, Points, Any]) -> tuple[Any, Any]:
        x, *per_query = arrays

        def on_queries(first: Array | None, arrays: Any) -> tuple[Any, Any]:
            points = arrays[0]._replace(first=None if first is None else first[None])
            of_queries, *sums = function(x, points, arrays[1])
            return of_queries, sums

        of_queries, (of_images, of_batch) = in_chunks(on_queries, per_query, 1, chunk.queries)
        return (of_queries, jax.tree.map(lambda a: a.astype(x.dtype), of_images)), of_batch

    (of_queries, of_images), of_batch = in_chunks(on_images, (x, points, dy), 0, chunk.images)
    return of_queries, of_images, of_batch
