"""Every public op under JAX's transformations and on many devices, with its kernels in place.

An op joins by its line in `jaxdeform/_examples.py`. The same op in XLA is the oracle: JAX
transforms that by its own rules.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

from jaxdeform._examples import EXAMPLES
from tests.support.harness import assert_close


def name_of(example):
    return example.op.__name__


# Options that change what an op is linear in, or how its gradient is found.
_VARIANTS = {
    "bicubic": ("grid_sample", {"mode": "bicubic", "padding_mode": "reflection"}),
    "fill": ("grid_sample", {"fill_value": 2.0, "normalized": False}),
    "causal-silu": ("depthwise_conv", {"padding": "CAUSAL", "activation": "silu"}),
    "strided-relu": ("depthwise_conv", {"strides": 2, "activation": "relu"}),
}
_BY_NAME = {name_of(example): example for example in EXAMPLES}
_SLOW_TO_TRACE = {"roi_align"}

every_op = pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=name, marks=[pytest.mark.thorough] * (name in _SLOW_TO_TRACE))
        for name, example in _BY_NAME.items()
    ]
    + [
        pytest.param(
            dataclasses.replace(_BY_NAME[op], options=options), id=name, marks=pytest.mark.thorough
        )
        for name, (op, options) in _VARIANTS.items()
    ],
)


def gradients(function):
    return jax.value_and_grad(lambda arrays: jnp.sum(jnp.sin(function(arrays)) ** 2))


def with_kernels(example):
    return functools.partial(example, implementation="pallas")


def assert_same_as_xla(example, program, arrays):
    functions = [functools.partial(example, implementation=i) for i in ("pallas", "xla")]
    assert_close(*(jax.jit(program(function))(arrays) for function in functions), 2e-5)
