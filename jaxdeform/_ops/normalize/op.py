"""`normalize`'s two passes, as arithmetic on rows and their sums."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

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
        def terms(x: Array) -> list[Array]:
            return [self.norm.term(x)]

        def finish(x: Array, size: Array) -> tuple[Array, Array]:
            inverse = self._inverse_norm(size)
            return x * inverse, 1 / inverse

        rows = [x.reshape(len(x), -1)]
        return map_rows(config.forward, terms, finish, rows, [], self.norm.return_norm)

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array]:
        def terms(x: Array, dy: Array) -> list[Array]:
            return [self.norm.term(x), x * dy]

        def finish(x: Array, dy: Array, size: Array, dot: Array, dnorm: Any = 0.0) -> Any:
            inverse = self._inverse_norm(size)
            scale = 1.0 if self.norm.fix_gradient else inverse
            direction = x * inverse if self.norm.ord == 2 else jnp.sign(x)
            return dy * scale + direction * (dnorm - dot * inverse * scale), None

        rows = [a.reshape(len(a), -1) for a in (operands[0], cotangents[0])]
        dnorm = [a.ravel() for a in cotangents[1:] if self.norm.bp_norm]
        return map_rows(config.backward, terms, finish, rows, dnorm)

    def _inverse_norm(self, size: Array) -> Array:
        size += self.norm.epsilon
        return lax.rsqrt(size) if self.norm.ord == 2 else 1 / size
