"""Every public op under JAX's transformations and on many devices, with its kernels in place.

An op joins by its line in `jaxdeform/_examples.py`. The same op in XLA is the oracle: JAX
transforms that by its own rules.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES, Example
from tests.support.harness import assert_close


def name_of(example):
    return example.op.__name__


_BY_NAME = {name_of(example): example for example in EXAMPLES}
_PACKED = {"x": (5, 6), "kernel": (3, 1, 6), "segment_ids": (5,)}


def _variant(op, options, **fields):
    return dataclasses.replace(_BY_NAME[op], options=options, **fields)


# Options that change what an op is linear in, or how its gradient is found.
_VARIANTS = {
    "bicubic": _variant("grid_sample", {"mode": "bicubic", "padding_mode": "reflection"}),
    "fill": _variant("grid_sample", {"fill_value": 2.0, "normalized": False}),
    "causal-silu": _variant("depthwise_conv", {"padding": "CAUSAL", "activation": "silu"}),
    "strided-relu": _variant("depthwise_conv", {"strides": 2, "activation": "relu"}),
    "packed": _variant(
        "depthwise_conv", {"padding": "CAUSAL"}, shapes=_PACKED, integers=("segment_ids",)
    ),
}
_THOROUGH = {"roi_align", "map_coordinates", "splat", *_VARIANTS}  # the first three are slow


def spline_filter(input):
    return jnp.vectorize(jd.ndimage.spline_filter, signature="(h,w)->(h,w)")(input)


# The ops that have no kernels, and so no `implementation`.
ON_XLA_ALONE = [
    Example(jd.affine_grid, {"theta": (2, 3)}, {"size": (3, 4)}),
    Example(spline_filter, {"input": (7, 30)}),
    Example(jd.box_iou, {"a": (9, 4), "b": (7, 4)}, {"generalized": True}),
]

# The arrays that no op is linear in.
_POSITIONS = {"offset", "locations", "grid", "flow", "boxes", "coordinates"}


def linear_arrays(example):
    nonlinear = example.op is jd.normalize or {"fill_value", "activation"} & set(example.options)
    if nonlinear or not example.differentiable:
        return []
    return [name for name in example.shapes if name not in {*_POSITIONS, *example.integers}]


def every(condition):
    """Parametrises a test over the examples that it has something to say about."""
    chosen = [
        pytest.param(example, id=name, marks=[pytest.mark.thorough] * (name in _THOROUGH))
        for name, example in (_BY_NAME | _VARIANTS).items()
        if condition(example)
    ]
    return pytest.mark.parametrize("example", chosen)


every_op = every(lambda example: True)
every_differentiable_op = every(lambda example: example.differentiable)
every_linear_op = every(linear_arrays)


def gradients(function):
    return jax.value_and_grad(lambda arrays: jnp.sum(jnp.sin(function(arrays)) ** 2))


def with_kernels(example):
    return functools.partial(example, implementation="pallas")


def assert_same_as_xla(example, program, arrays):
    functions = [functools.partial(example, implementation=i) for i in ("pallas", "xla")]
    assert_close(*(jax.jit(program(function))(arrays) for function in functions), 2e-5)
