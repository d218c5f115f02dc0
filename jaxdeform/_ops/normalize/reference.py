"""Normalisation in `jax.numpy`.

Squares leave a dtype's range long before a norm does. As in Blue's algorithm, one pass sums them at
a few scales, and the norm comes from the sum that stayed in range.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdeform._mosaic import floats
from jaxdeform._runtime.op import widen
from jaxdeform._shapes.indexing import total


@dataclasses.dataclass(frozen=True)
class Norm:
    """The options of `normalize`, and the elementwise arithmetic that its kernels share."""

    ord: int
    epsilon: float
    return_norm: bool
    fix_gradient: bool
    bp_norm: bool

    def scales(self, dtype: DTypeLike) -> list[float]:
        """One; then one for huge numbers; then one for tiny ones, unless `epsilon` drowns them."""
        # For float32 this is 2**80. Every number's square is then in range at some scale.
        large = 2.0 ** (np.finfo("f8" if dtype == jnp.float64 else "f4").maxexp * 5 // 8)
        if self.epsilon < 1 / large:
            return [1.0, 1 / large, large]
        return [1.0] if dtype == jnp.float16 else [1.0, 1 / large]  # float16's squares all fit

    def term(self, x: Array, scale: float) -> Array:
        """What is summed."""
        # Without `at_least`, XLA would square `x` and the scale separately.
        x = x if scale == 1 else floats.at_least(abs(x) * scale, 0)
        return x * x if self.ord == 2 else abs(x)

    def choose(self, scales: Sequence[float], sums: Sequence[Array], values: Sequence[Any]) -> Any:
        """Of a value for each scale, that of the scale whose sum is in range."""
        value = values[0]
        if len(scales) > 1:
            value = jnp.where(sums[0] > scales[1] ** -1.5, values[1], value)
        if len(scales) > 2:
            value = jnp.where(sums[0] < scales[1], values[2], value)
        return value

    def scale_and_inverse(
        self, scales: Sequence[float], sums: Sequence[Array]
    ) -> tuple[Any, Array]:
        """Two factors, each in range, whose product is one over the norm."""
        epsilons = [self.epsilon * scale * scale ** (self.ord - 1) for scale in scales]
        size = self.choose(scales, sums, [s + e for s, e in zip(sums, epsilons, strict=True)])
        return self.choose(scales, sums, scales), lax.rsqrt(size) if self.ord == 2 else 1 / size


def normalize(options: Norm, x: Array) -> list[Array]:
    """Over all the axes of `x`."""
    y, norm, _ = _normalize(options, tuple(options.scales(x.dtype)), True, widen(x))
    norm = norm if options.bp_norm else lax.stop_gradient(norm)
    return [y.astype(x.dtype), norm][: 1 + options.return_norm]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _normalize(options: Norm, scales: Sequence[float], alone: bool, x: Array) -> tuple[Array, ...]:
    """The result, the norm, and `scale_and_inverse`'s inverse. `alone` is without derivatives.

    On a GPU, XLA makes one kernel of a chain of reductions that each scale their own operand. So
    huge numbers are then brought down in such a step, to a size beside which `epsilon` is nothing.
    A derivative's use of the sums would break that chain, and there one pass finds all of them.
    """
    if alone and len(scales) == 2 and options.epsilon <= 1:
        excess = abs(x).max(keepdims=True) * scales[1] ** 0.5
        scale = 1 / jnp.minimum(jnp.maximum(excess, 1), 1 / scales[1])
        y, norm, inverse = _normalize(options, scales[:1], alone, x * scale)
        return y, norm / scale, inverse
    scale, inverse = options.scale_and_inverse(scales, _sums(options, scales, x))
    return x * scale * inverse, 1 / inverse / scale, inverse


def _sums(options: Norm, scales: Sequence[float], x: Array) -> list[Array]:
    return [options.term(x, scale).sum(keepdims=True) for scale in scales]


@_normalize.defjvp
def _tangents(options: Norm, scales: Sequence[float], _: bool, primals: Any, tangents: Any) -> Any:
    """Written out, since autodiff would square the norm, which may leave the range too."""
    (x,), (dx,) = primals, tangents
    y, norm, inverse = _normalize(options, scales, False, x)
    direction = y if options.ord == 2 else jnp.sign(x)
    dnorm = jnp.sum(direction * dx, keepdims=True)
    divisor = 1 if options.fix_gradient else norm
    if len(scales) > 2:  # whose third could overflow a product that is not chosen
        along_y = y * (dnorm / divisor)
    else:  # the same, in terms whose transposes are summed in the pass that finds the norm
        chosen = options.choose(scales, _sums(options, scales, x), scales)
        factor = inverse * (dnorm / divisor)
        along_y = total(x * s * jnp.where(chosen == s, factor, 0) for s in scales)
    return (y, norm, inverse), (dx / divisor - along_y, dnorm, -inverse * dnorm / norm)
