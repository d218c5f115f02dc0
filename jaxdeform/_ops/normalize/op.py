"""`normalize`'s two passes, as arithmetic on rows and their sums."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxdeform._ops.normalize import reference
from jaxdeform._ops.normalize.config import Config, select
from jaxdeform._ops.normalize.kernels import map_rows
from jaxdeform._ops.normalize.reference import Norm
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Op, Spec


@dataclasses.dataclass(frozen=True)
class Normalize(Op):
    """An example is all that one norm is taken over."""

    norm: Norm

    name = "normalize"
    recomputes = False

    def reference(self, x: Array) -> list[Array]:
        return reference.normalize(self.norm, x)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        return select(*operands)

    def forward(self, config: Config, x: Array) -> list[Array]:
        scales = self.norm.scales(x.dtype)

        def terms(x: Array) -> list[Array]:
            return [self.norm.term(x, scale) for scale in scales]

        def finish(x: Array, *sums: Array) -> tuple[Array, Array]:
            scale, inverse = self.norm.scale_and_inverse(scales, sums)
            return x * scale * inverse, 1 / inverse / scale

        rows = [x.reshape(len(x), -1)]
        return map_rows(config.forward, terms, finish, rows, [], self.norm.return_norm)

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        scales = self.norm.scales(operands[0].dtype)

        def terms(x: Array, dy: Array) -> list[Array]:
            return [self.norm.term(x, s) for s in scales] + [x * s * dy for s in scales]

        def finish(x: Array, dy: Array, *numbers: Array) -> tuple[Array, None]:
            count = len(scales)
            sums, dots, dnorm = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
            scale, inverse = self.norm.scale_and_inverse(scales, sums)
            direction = x * scale * inverse if self.norm.ord == 2 else jnp.sign(x)
            dx = dy - direction * (self.norm.choose(scales, sums, dots) * inverse)
            dx = dx if self.norm.fix_gradient else dx * inverse * scale
            return dx + direction * dnorm[0] if dnorm else dx, None

        rows = [a.reshape(len(a), -1) for a in (operands[0], cotangents[0])]
        dnorm = [a.ravel() for a in cotangents[1:] if self.norm.bp_norm]
        return map_rows(config.backward, terms, finish, rows, dnorm)
