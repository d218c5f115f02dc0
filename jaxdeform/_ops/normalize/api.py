"""L1 and L2 normalisation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform._kernels import rowwise
from jaxdeform._runtime import launch as _launch
from jaxdeform._runtime.op import Implementation, Op, widen
from jaxdeform._shapes import checks

_EPSILON = {1: 1e-6, 2: 1e-12}


def normalize(
    x: ArrayLike,
    *,
    ord: int = 2,
    axis: int | Sequence[int] = -1,
    epsilon: float | None = None,
    return_norm: bool = False,
    fix_gradient: bool = False,
    bp_norm: bool = True,
    implementation: Implementation = None,
) -> Any:
    """Divides `x` by its norm: `sqrt(sum(x**2) + epsilon)` or `sum(abs(x)) + epsilon`.

    Args:
      x: any shape.
      ord: 2 or 1.
      axis: the axis or axes that the norm is taken over.
      epsilon: by default 1e-12 for `ord=2`, and 1e-6 for `ord=1`.
      return_norm: whether to return the norm too.
      fix_gradient: leaves the division by the norm out of the gradient, as Caffe's layer can. That
        is on purpose not the true gradient.
      bp_norm: False stops the gradient that comes back through the returned norm.
      implementation: "pallas", "xla", or None for XLA, which fuses this op with its neighbours.

    Returns:
      `y`, like `x`; or `(y, norm)`, with the norm in float32 at least and the reduced axes kept.

    Example:
      >>> y, norm = jd.normalize(jnp.array([3.0, -1.0]), ord=1, epsilon=0, return_norm=True)
      >>> y.tolist(), norm.tolist()
      ([0.75, -0.25], [4.0])
    """
    x = checks.floating("x", x)
    checks.one_of("ord", ord, tuple(_EPSILON))
    checks.implementation(implementation)
    epsilon = _EPSILON[ord] if epsilon is None else checks.number("epsilon", epsilon)
    if epsilon < 0:
        raise ValueError(f"epsilon must not be negative, but it is {epsilon}.")
    op = Normalize(ord, epsilon, bool(return_norm), bool(fix_gradient), bool(bp_norm))
    y, *norm = _normalize(op, implementation or "xla", checks.axes(axis, x), x)
    return (y, *norm) if return_norm else y


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _normalize(
    op: "Normalize", implementation: Implementation, axes: tuple[int, ...], x: Array
) -> list[Array]:
    trailing = range(x.ndim - len(axes), x.ndim)
    outputs = _launch.call(op, implementation, trailing.start, jnp.moveaxis(x, axes, trailing))
    return [jnp.moveaxis(output, trailing, axes) for output in outputs]


@dataclasses.dataclass(frozen=True)
class Normalize(Op):
    """An example is all that one norm is taken over."""

    ord: int
    epsilon: float
    return_norm: bool
    fix_gradient: bool
    bp_norm: bool

    name = "normalize"
    recomputes = False

    def xla(self, x: Array) -> list[Array]:
        values = widen(x)
        size = self._size(values).sum(keepdims=True) + self.epsilon
        norm = jnp.sqrt(size) if self.ord == 2 else size
        y = values * (1 / norm)
        if self.fix_gradient:
            y = lax.stop_gradient(y) + lax.stop_gradient(norm) * (y - lax.stop_gradient(y))
        norm = norm if self.bp_norm else lax.stop_gradient(norm)
        return [y.astype(x.dtype), norm][: 1 + self.return_norm]

    def forward(self, x: Array) -> list[Array]:
        def finish(x: Array, size: Array) -> tuple[Array, Array]:
            inverse = self._inverse_norm(size)
            return x * inverse, 1 / inverse

        rows = [x.reshape(len(x), -1)]
        return rowwise.map_rows(lambda x: [self._size(x)], finish, rows, [], self.return_norm)

    def backward(
        self, wanted: Sequence[bool], operands: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array]:
        def finish(x: Array, dy: Array, size: Array, dot: Array, dnorm: Any = 0.0) -> Any:
            inverse = self._inverse_norm(size)
            scale = 1.0 if self.fix_gradient else inverse
            direction = x * inverse if self.ord == 2 else jnp.sign(x)
            return dy * scale + direction * (dnorm - dot * inverse * scale), None

        rows = [a.reshape(len(a), -1) for a in (operands[0], cotangents[0])]
        dnorm = [a.ravel() for a in cotangents[1:] if self.bp_norm]
        return rowwise.map_rows(lambda x, dy: [self._size(x), x * dy], finish, rows, dnorm)

    def _size(self, x: Array) -> Array:
        # Not `abs`, whose slope at zero is one in JAX.
        return x * (x if self.ord == 2 else jnp.sign(x))

    def _inverse_norm(self, size: Array) -> Array:
        return lax.rsqrt(size + self.epsilon) if self.ord == 2 else 1 / (size + self.epsilon)
