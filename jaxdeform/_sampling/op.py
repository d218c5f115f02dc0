"""What the sampling ops share. Each only arranges its operands, and names its output's shape."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxdeform._kernels import atomic_scatter, gather, scatter, square_scatter, weighted_sum
from jaxdeform._kernels.layouts import Columns, Layout, Sums
from jaxdeform._kernels.samples import Points
from jaxdeform._runtime.op import Op
from jaxdeform._sampling.positions import LevelSampler, WindowSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._shapes.indexing import Shape, total


@dataclasses.dataclass(frozen=True)
class SamplingOp(Op):
    """Returns every sample, point by point. Operands are the image, coordinates and any weights."""

    sampler: Sampler
    reproducible: bool

    @abc.abstractmethod
    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        """`x` as `(..., pixels, groups, depth)`, and the points, for one example or a batch."""

    @abc.abstractmethod
    def output_shape(self, x: Array, coordinates: Array, *weights: Array) -> Shape:
        """For one example."""

    def xla(self, *operands: Array) -> list[Array]:
        x, points = self.arrange(*operands)
        samples = self.sampler.sample(x, points.coordinates, points.weights)
        return [self._combine(samples).astype(x.dtype).reshape(self.output_shape(*operands))]

    def forward(self, *operands: Array) -> list[Array]:
        x, points = self.arrange(*operands)
        return [gather.columns(self.sampler, x, points, _columns(x))]

    def backward(
        self, wanted: Sequence[bool], operands: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array | None]:
        (x, points), (cotangent,) = self.arrange(*operands), cotangents
        dx, dpoints = None, Points(None, None)
        if wanted[0]:
            task = self.sampler, x, points, self._layout(x), cotangent
            dx = image_gradient(*task, x.dtype, self.reproducible)
        if any(wanted[1:]):
            dpoints = self._point_gradients(x, points, cotangent)
        return [dx, dpoints.coordinates, dpoints.weights]

    def _combine(self, samples: Array) -> Array:
        return samples.swapaxes(1, 2)

    def _layout(self, x: Array) -> Layout:
        return _columns(x)

    def _point_gradients(self, x: Array, points: Points, cotangent: Array) -> Points:
        return gather.point_gradients(self.sampler, x, points, _columns(x), cotangent)[0]


@dataclasses.dataclass(frozen=True)
class SummingOp(SamplingOp):
    """Returns the sum of each query's samples."""

    def query_grid(self, points: Points) -> Shape:
        """How the queries lie, so that the kernels can take neighbours together."""
        return points.shape[1:2]

    def forward(self, *operands: Array) -> list[Array]:
        x, points = self.arrange(*operands)
        return [weighted_sum.weighted_sum(self.sampler, x, points, self.query_grid(points))]

    def _combine(self, samples: Array) -> Array:
        # XLA's GPU code for a long reduction over gathers is many times slower than for additions.
        return total(jnp.unstack(samples, axis=2)) if samples.shape[2] <= 64 else samples.sum(2)

    def _layout(self, x: Array) -> Layout:
        return Sums(x.shape[-1])

    def _point_gradients(self, x: Array, points: Points, cotangent: Array) -> Points:
        grid = self.query_grid(points)
        return weighted_sum.point_gradients(self.sampler, x, points, grid, cotangent)


def image_gradient(
    sampler: Sampler,
    x: Array,
    points: Points,
    layout: Layout,
    cotangent: Array,
    dtype: DTypeLike,
    reproducible: bool,
) -> Array:
    if not reproducible and atomic_scatter.is_faster(x.shape[-1]):
        return atomic_scatter.image_gradient(sampler, x, points, layout, cotangent).astype(dtype)
    if isinstance(sampler, LevelSampler) and square_scatter.is_faster(sampler, x, points):
        return square_scatter.image_gradient(sampler, x, points, cotangent)
    return scatter.image_gradient(sampler, x, points, layout, cotangent, dtype)


def arrange_window(
    sampler: WindowSampler, x: Array, offset: Array, weights: Array | None
) -> tuple[Array, Points]:
    """`SamplingOp.arrange`, for offsets and weights as a convolution predicts them."""
    batch, groups = x.shape[: -sampler.rank - 1], offset.shape[-1] // sampler.points // sampler.rank
    shape = (*batch, math.prod(sampler.window.output), groups, sampler.points)
    weights = None if weights is None else weights.reshape(shape)
    x = x.reshape(*batch, sampler.pixels, groups, -1)
    return x, Points(offset.reshape(*shape, sampler.rank), weights)


def _columns(x: Array) -> Columns:
    return Columns(x.shape[-2] * x.shape[-1], blocks=1)
