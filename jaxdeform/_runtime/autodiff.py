"""Derivatives of a launch, in both directions.

`jax.custom_vjp` attaches the backward kernels, but has no forward mode. So that goes around it: the
tangent of a forward launch is another launch, which is linear, and whose transpose calls the
`custom_vjp`. Reverse mode only ever transposes it, and forward mode only ever evaluates it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxdeform._runtime.launch import Launch, launch_p, restrict


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_backward(launch: Launch, *operands: Array) -> list[Array]:
    return launch(*operands)


def _forward(launch: Launch, *primals: Any) -> tuple[list[Array], Any]:
    operands = [primal.value for primal in primals]
    backward = dataclasses.replace(launch, wanted=tuple(primal.perturbed for primal in primals))
    return launch(*operands), (backward, operands)


def _backward(_: Launch, residuals: Any, cotangents: Sequence[Any]) -> tuple[Array | None, ...]:
    launch, operands = residuals
    gradients = iter(launch(*operands, *map(_instantiate, cotangents)))
    return tuple(next(gradients) if wanted else None for wanted in launch.wanted)


def _jvp(primals: Any, tangents: Any, *, launch: Launch) -> tuple[Any, Any]:
    moving = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    positions = [i for i, moves in enumerate(moving) if moves]
    tangents = [tangents[i] for i in positions]
    if launch == launch.forward:
        return launch(*primals), dataclasses.replace(launch, moving=moving)(*primals, *tangents)
    # Second derivatives come from the XLA definition.
    function, chosen = restrict(launch.on_xla, primals, positions)
    return launch(*primals), jax.jvp(function, chosen, tangents)[1]


def _transpose(cotangents: Any, *inputs: Any, launch: Launch) -> list[Any]:
    unknown = [i for i, value in enumerate(inputs) if ad.is_undefined_primal(value)]
    count = len(launch.wanted or launch.moving or inputs)
    # The operand, or the output, that each unknown input is a change of.
    if launch.moving:
        sources = dict(enumerate(launch.marked, start=count))
    elif launch.wanted:
        sources = {i: i - count for i in range(count, len(inputs))}
    else:
        sources = {i: i for s in launch.op.linear if set(unknown) <= set(s) for i in s}
    if not sources.keys() >= set(unknown):
        raise TypeError(f"{launch.op.name} is not linear in the arrays that it is transposed to.")

    operands, cotangents = (
        list(map(_instantiate, inputs[:count])),
        list(map(_instantiate, cotangents)),
    )
    if launch.wanted:
        tangents = dataclasses.replace(launch.forward, moving=launch.wanted)(*operands, *cotangents)
        results = [tangents[sources[i]] for i in unknown]
    else:
        # Nothing uses the outputs, so JAX drops this forward pass.
        differentiable = functools.partial(_with_backward, launch.forward)
        function, chosen = restrict(differentiable, operands, [sources[i] for i in unknown])
        results = jax.vjp(function, *chosen)[1](cotangents)
    by_position = dict(zip(unknown, results, strict=True))
    return [by_position.get(i) for i in range(len(inputs))]


def _instantiate(value: Any) -> Array:
    """Zeros in place of any of JAX's stand-ins for an array."""
    absent = isinstance(value, SymbolicZero | ad.Zero) or ad.is_undefined_primal(value)
    return ad.zeros_like_aval(value.aval) if absent else value


def register() -> None:
    _with_backward.defvjp(_forward, _backward, symbolic_zeros=True)
    ad.primitive_jvps[launch_p] = _jvp
    ad.primitive_transposes[launch_p] = _transpose
