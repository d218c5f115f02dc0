"""Finds out which routes a program would run, without running or compiling it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.launch import launch_p


def configs(device: Device, function: Callable[..., Any], *args: Any) -> list[Any]:
    """The `Config` of each pass of each op in `function(*args)`, in order."""

    def search(jaxpr: Jaxpr) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            if equation.primitive is launch_p:
                yield equation.params["launch"].config([v.aval for v in equation.invars], device)
            for inner in jaxprs_in_params(equation.params):
                yield from search(inner)

    return list(search(jax.make_jaxpr(function)(*args).jaxpr))
