"""Attaches an op's backward kernels to its forward ones."""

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
def differentiable(launch: Launch, *operands: Array) -> list[Array]:
    return launch(*operands)


def _forward(launch: Launch, *primals: Any) -> tuple[list[Array], Any]:
    operands = [primal.value for primal in primals]
    backward = dataclasses.replace(launch, wanted=tuple(primal.perturbed for primal in primals))
    return launch(*operands), (backward, operands)


def _backward(_: Launch, residuals: Any, cotangents: Sequence[Any]) -> tuple[Array | None, ...]:
    launch, operands = residuals
    cotangents = [
        ad.zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents
    ]
    gradients = iter(launch(*operands, *cotangents))
    return tuple(next(gradients) if wanted else None for wanted in launch.wanted)


def _jvp(primals: Any, tangents: Any, *, launch: Launch) -> tuple[Any, Any]:
    """Only derivatives of gradients get here, and they come from the XLA definition."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    function, chosen = restrict(launch.on_xla, primals, moving)
    return launch(*primals), jax.jvp(function, chosen, [tangents[i] for i in moving])[1]


def register() -> None:
    differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
    ad.primitive_jvps[launch_p] = _jvp
