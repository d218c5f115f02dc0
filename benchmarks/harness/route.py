"""Which card's kernels, and which route, the benchmark asks for."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxdeform._runtime import routes
from jaxdeform._runtime.device import default_device
from jaxdeform._runtime.op import Kernels
from jaxdeform._runtime.selections import configs

NAMES = (
    *("fused", "columns", "products", "shared-memory"),
    *("tensor-cores", "through-activation", "both-gradients", "registers"),
)


def implementation(capability: str | None, route: str | None) -> Kernels | None:
    """None, the default call, unless a capability such as "8.0" or a route is named."""
    if not capability and not route:
        return None
    return Kernels(default_device().posing_as(capability) if capability else None, route)


def forcing(route: str, base: Kernels | None) -> Kernels:
    return dataclasses.replace(base or Kernels(), route=route)


def taken(function: Callable[..., Any], arrays: Any) -> set[str] | None:
    """The routes of `function(**arrays)`, or None if it asks for no kernels."""
    found = configs(default_device(), lambda arrays: function(**arrays), arrays)
    return {name for config in found for name in routes.names(config)} if found else None
