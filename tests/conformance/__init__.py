"""Every public op under JAX's transformations and on many devices, with its kernels in place.

An op joins by its line in `jaxdeform/_examples.py`. The same op in XLA is the oracle: JAX
transforms that by its own rules.
"""

import functools

import jax
import jax.numpy as jnp
import pytest

from jaxdeform._examples import EXAMPLES
from tests.harness import assert_close


def name_of(example):
    return example.op.__name__


every_op = pytest.mark.parametrize("example", EXAMPLES, ids=name_of)


def gradients(function):
    return jax.value_and_grad(lambda arrays: jnp.sum(jnp.sin(function(arrays)) ** 2))


def with_kernels(example):
    return functools.partial(example, implementation="pallas")


def assert_same_as_xla(example, program, arrays):
    functions = [functools.partial(example, implementation=i) for i in ("pallas", "xla")]
    assert_close(*(jax.jit(program(function))(arrays) for function in functions), 2e-5)
