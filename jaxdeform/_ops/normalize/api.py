"""`normalize`: its documentation, and the checks of its arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.normalize.config import DEFAULT
from jaxdeform._ops.normalize.op import Normalize
from jaxdeform._ops.normalize.reference import Norm
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain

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
    ord = plain(ord)
    checks.one_of("ord", ord, tuple(_EPSILON))
    check_implementation(implementation)
    epsilon = _EPSILON[ord] if epsilon is None else checks.number("epsilon", epsilon)
    if epsilon < 0:
        raise ValueError(f"epsilon must not be negative, but it is {epsilon}.")
    flags = {"return_norm": return_norm, "fix_gradient": fix_gradient, "bp_norm": bp_norm}
    op = Normalize(Norm(ord, epsilon, *map(checks.flag, flags, flags.values())))
    y, *norm = _normalize(op, implementation or DEFAULT, checks.axes(axis, x), x)
    return (y, *norm) if return_norm else y


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _normalize(
    op: Normalize, implementation: Implementation, axes: tuple[int, ...], x: Array
) -> list[Array]:
    trailing = range(x.ndim - len(axes), x.ndim)
    outputs = call(op, implementation, trailing.start, jnp.moveaxis(x, axes, trailing))
    return [jnp.moveaxis(output, trailing, axes) for output in outputs]
