"""The kernels that a call would launch, found without tracing their bodies or compiling."""

from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jaxdeform._mosaic import grid
from jaxdeform._runtime.launch import launch_p


class Kernel(NamedTuple):
    name: str
    scratch: list


def launched(function, arrays, device):
    """By both passes of `function(arrays)`, in which ops take the routes of `device`."""
    found = []

    def kernel(body, name, types, blocks, warpgroups, scratch):
        found.append(Kernel(name, scratch))
        return lambda *_: [jnp.zeros(t.shape, t.dtype) for t in types]

    def kernel_in_place(*arguments):
        fresh = kernel(*arguments)
        return lambda _, in_place: [*fresh(), *in_place]

    def both_passes(arrays):
        y, pullback = jax.vjp(function, arrays)
        return y, pullback(y)

    def search(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive is launch_p:
                launch, types = equation.params["launch"], [v.aval for v in equation.invars]
                jax.eval_shape(lambda *a, launch=launch: launch.on_kernels(device, *a), *types)
            for inner in jaxprs_in_params(equation.params):
                search(inner)

    with mock.patch.multiple(grid, kernel=kernel, kernel_in_place=kernel_in_place):
        search(jax.make_jaxpr(both_passes)(arrays).jaxpr)
    return found
