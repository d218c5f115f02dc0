"""`splat`, the transpose of `warp`. Its forward pass is `warp`'s gradient to the image, and its
backward pass is `warp` itself."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdeform._ops.grid_sample.positions import GridSampler
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import AsIfLarge, Op, Spec
from jaxdeform._sampling import gather
from jaxdeform._sampling.config import Config
from jaxdeform._sampling.interpolation import LINEAR
from jaxdeform._sampling.resample import Resample
from jaxdeform._sampling.sampler import Axis
from jaxdeform._shapes.indexing import Shape


class _Landings(GridSampler):
    """A pixel whose flow is NaN lands nowhere, so only its gradients can show that it was."""

    def _position(self, coordinate: Array, size: int) -> Axis:
        axis = super()._position(coordinate, size)
        return axis._replace(slope=1 + 0 * axis.fraction)


@dataclasses.dataclass(frozen=True)
class Splat(Op):
    image: Shape

    name = "splat"
    gathers = True

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [(0,)]

    @property
    def _warp(self) -> Resample:
        return Resample(_Landings((self.image,), "zeros", LINEAR, "zeros", False, "flow"))

    def reference(self, x: Array, flow: Array) -> list[Array]:
        return _transposed(self._warp.reference, x, flow)

    def blanks(self, x: Array, flow: Array) -> list[Array]:
        return [x]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        return _transposed(functools.partial(self._warp.on_xla, batch_axes, form=form), *operands)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        return self._warp.select(operands, wanted, device)

    def forward(self, config: Config, x: Array, flow: Array) -> list[Array]:
        return [self._warp.image_gradient(config.scatter, *self._warp.arrange(x, flow), x)]

    def backward(
        self,
        config: Any,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array | None]:
        (x, flow), (dy,) = operands, cotangents
        if not wanted[1]:
            return [*self._warp.forward(config, dy, flow), None]
        image, points = self._warp.arrange(dy, flow)
        sampler, layout = self._warp.sampler, self._warp.layout(image)
        dpoints, dx = gather.point_gradients(
            config.samples, sampler, image, points, layout, x, with_columns=wanted[0]
        )
        return [dx, dpoints.coordinates]


def _transposed(warp: Callable[..., Any], x: Array, flow: Array) -> list[Array]:
    _, pullback = jax.vjp(lambda image: warp(image, flow), jnp.zeros_like(x))
    return list(pullback([x]))
