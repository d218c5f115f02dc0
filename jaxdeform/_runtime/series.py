"""A sum whose number of terms is known only as the program runs.

JAX cannot transpose a `while_loop`. But the tangent of a sum, its transpose and its batch are each
a sum again, so as a primitive it takes every transformation, to any order, and saves no term.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jaxdeform._runtime.launch import restrict
from jaxdeform._runtime.sharding import vary_together


@dataclasses.dataclass(frozen=True)
class _Term:
    """Hides its jaxpr from JAX, which would want more rules of a primitive that had one."""

    jaxpr: Any = dataclasses.field(repr=False)

    def __call__(self, *inputs: Array) -> list[Array]:
        return jaxpr_as_fun(self.jaxpr)(*inputs)

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The primitive's inputs: the term's own, and then any sums to start from."""
        count = len(self.jaxpr.in_avals)
        return inputs[:count], inputs[count:]


def series(
    term: Callable[..., Sequence[Array]],
    length: Array,
    *operands: Array,
    start: Sequence[Array] = (),
) -> list[Array]:
    """The sum of `term(i, *operands)`, a list of float arrays, for each `i` below `length`.

    Later terms must be zero, as a batch runs to its greatest length. `term` closes over no tracer.
    The terms are added to `start` in place, so a chain of series needs memory for only one.
    """
    inputs = vary_together([length, *operands, *start])
    return series_p.bind(*inputs, term=_Term(jax.make_jaxpr(term)(*inputs[: 1 + len(operands)])))


def _sum(*inputs: Array, term: _Term) -> list[Array]:
    (length, *operands), start = term.split(inputs)

    def add(i: Array, sums: list[Array]) -> list[Array]:
        return list(map(jnp.add, sums, term(i, *operands)))

    start = start or list(map(ad.zeros_like_aval, term.jaxpr.out_avals))
    return lax.fori_loop(jnp.zeros_like(length), length, add, list(start))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, term: _Term) -> tuple[Any, Any]:
    sums = series_p.bind(*primals, term=term)
    (primals, _), (tangents, start) = term.split(primals), term.split(tangents)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    if not moving:
        return sums, start
    count = len(primals)

    def tangent(*inputs: Array) -> list[Array]:
        function, chosen = restrict(term, inputs[:count], moving)
        return jax.jvp(function, chosen, list(inputs[count:]))[1]

    start = list(map(ad.instantiate_zeros, start))
    return sums, series(tangent, *primals, *(tangents[i] for i in moving), start=start)


def _transpose(cotangents: Sequence[Any], *every: Any, term: _Term) -> list[Array | None]:
    inputs, start = term.split(every)
    unknown = [i for i, value in enumerate(inputs) if ad.is_undefined_primal(value)]
    known = [i for i in range(len(inputs)) if i not in unknown]

    def transposed(*values: Array) -> list[Array]:
        given = dict(zip(known, values, strict=False))
        at_zero = [
            given.get(i, ad.zeros_like_aval(aval)) for i, aval in enumerate(term.jaxpr.in_avals)
        ]
        function, chosen = restrict(term, at_zero, unknown)
        return list(jax.vjp(function, *chosen)[1](list(values[len(known) :])))

    operands = *(inputs[i] for i in known), *map(ad.instantiate_zeros, cotangents)
    gradients = dict(zip(unknown, series(transposed, *operands), strict=True)) if unknown else {}
    pairs = zip(start, cotangents, strict=False)
    to_start = [cotangent if ad.is_undefined_primal(value) else None for value, cotangent in pairs]
    return [*map(gradients.get, range(len(inputs))), *to_start]


def _vmap(inputs: Sequence[Array], dims: Sequence[Any], *, term: _Term) -> tuple[Any, Any]:
    size = next(a.shape[dim] for a, dim in zip(inputs, dims, strict=True) if dim is not None)
    ((length, *operands), start), (dims, start_dims) = term.split(inputs), term.split(dims)
    start = [batching.bdim_at_front(*pair, size) for pair in zip(start, start_dims, strict=True)]
    batched = jax.vmap(term, (None, *dims[1:]), axis_size=size)
    sums = series(batched, length.max(initial=0), *operands, start=start)
    return sums, [0] * len(sums)


series_p = Primitive("jaxdeform_series")
series_p.multiple_results = True
series_p.def_impl(lambda *inputs, term: xla.apply_primitive(series_p, *inputs, term=term))
series_p.def_abstract_eval(lambda *_, term: term.jaxpr.out_avals)
mlir.register_lowering(series_p, mlir.lower_fun(_sum))
ad.primitive_jvps[series_p] = _jvp
ad.primitive_transposes[series_p] = _transpose
batching.primitive_batchers[series_p] = _vmap
