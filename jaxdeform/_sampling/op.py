"""The passes that the sampling ops share. Each op says how its operands are arranged."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.queries import Chunk, Queries, QueryOp
from jaxdeform._sampling import config as routes
from jaxdeform._sampling import gather, reference, weighted_sum
from jaxdeform._sampling.config import Config
from jaxdeform._sampling.layouts import Columns, Layout, Sums
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._sampling.scatter.config import select as select_scatter
from jaxdeform._sampling.scatter.kernels import scatter
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class SamplingOp(QueryOp):
    """Operands are the image, coordinates and any weights. A subclass says what is returned."""

    sampler: Sampler

    gathers = True

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return (0,), (2,)

    @abc.abstractmethod
    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        """`x` as `(..., pixels, groups, depth)`, and the points, for one example or a batch."""

    @abc.abstractmethod
    def output_shape(self, x: Array, coordinates: Array, *weights: Array) -> Shape:
        """For one example."""

    @abc.abstractmethod
    def select_samples(self, x: Spec, points: Points) -> Any:
        """The route of the forward pass, for the types that `arrange` gives."""

    @abc.abstractmethod
    def combine(self, samples: Array) -> Array:
        """The output, from what `reference.sample` returns."""

    @abc.abstractmethod
    def layout(self, x: Array | Spec) -> Layout: ...

    @abc.abstractmethod
    def point_gradients(self, config: Any, x: Array, points: Points, dy: Array) -> Points: ...

    def queries(self, *operands: Array) -> Queries:
        x, points = self.arrange(*operands)
        dtype = x.dtype

        def rows(x: Array, points: Points, chunk: Chunk) -> Array:
            samples = reference.sample(self.sampler, x, chunk, points.coordinates, points.weights)
            return self.combine(samples).astype(dtype)

        scratch = reference.scratch(self.sampler, x, points.coordinates)
        return Queries(rows, x, points, self.output_shape(*operands), dtype, scratch)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        x, points = jax.eval_shape(self.arrange, *operands)
        # Its kernels take corners that lie side by side, so padding that folds is written out.
        sampler = self.sampler.unfolded()
        padded = Spec((x.shape[0], sampler.pixels, *x.shape[2:]), x.dtype)
        to_image = select_scatter(sampler, padded, points, self.layout(x), device)
        return Config(self.select_samples(x, points), to_image)

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array | None]:
        (x, points), (dy,) = self.arrange(*operands), cotangents
        dx, dpoints = None, Points(None, None)
        if wanted[0]:
            dx = self.image_gradient(config.scatter, x, points, dy)
        if any(wanted[1:]):
            dpoints = self.point_gradients(config.samples, x, points, dy)
        return [dx, dpoints.coordinates, dpoints.weights]

    def image_gradient(self, config: Any, x: Array, points: Points, dy: Array) -> Array:
        return scatter(config, Spec.like(x), points, self.layout(x), dy)


@dataclasses.dataclass(frozen=True)
class GatheringOp(SamplingOp):
    """Returns every sample, point by point."""

    def combine(self, samples: Array) -> Array:
        return samples.swapaxes(1, 2)

    def layout(self, x: Array | Spec) -> Columns:
        return Columns(x.shape[-2] * x.shape[-1])

    def select_samples(self, x: Spec, points: Points) -> gather.Gather:
        return routes.gather(self.sampler, x, points, self.layout(x))

    def forward(self, config: Any, *operands: Array) -> list[Array]:
        x, points = self.arrange(*operands)
        return [gather.columns(config.samples, self.sampler, x, points, self.layout(x))]

    def point_gradients(self, config: Any, x: Array, points: Points, dy: Array) -> Points:
        return gather.point_gradients(config, self.sampler, x, points, self.layout(x), dy)[0]


@dataclasses.dataclass(frozen=True)
class SummingOp(SamplingOp):
    """Returns the sum of each query's samples."""

    def combine(self, samples: Array) -> Array:
        return reference.sum_points(samples)

    def layout(self, x: Array | Spec) -> Sums:
        return Sums(x.shape[-1])

    def select_samples(self, x: Spec, points: Points) -> weighted_sum.WeightedSum:
        return routes.weighted_sum(self.sampler, x, points)

    def forward(self, config: Any, *operands: Array) -> list[Array]:
        return [weighted_sum.sums(config.samples, self.sampler, *self.arrange(*operands))]

    def point_gradients(self, config: Any, x: Array, points: Points, dy: Array) -> Points:
        return weighted_sum.point_gradients(config, self.sampler, x, points, dy)


def arrange_window(
    sampler: WindowSampler, x: Array, offset: Array, weights: Array | None
) -> tuple[Array, Points]:
    """`SamplingOp.arrange`, for offsets and weights as a convolution predicts them."""
    batch, groups = x.shape[: -sampler.rank - 1], offset.shape[-1] // sampler.points // sampler.rank
    shape = (*batch, math.prod(sampler.window.output), groups, sampler.points)
    weights = None if weights is None else weights.reshape(shape)
    x = x.reshape(*batch, sampler.pixels, groups, -1)
    return x, Points(offset.reshape(*shape, sampler.rank), weights)
