"""A batch that is sharded over four host devices."""

import dataclasses
import functools
import re
from contextlib import nullcontext

import jax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES
from jaxdeform._runtime import lowering
from jaxdeform._runtime.launch import Launch
from tests.conformance import ON_XLA_ALONE, every_op, gradients, name_of
from tests.support.harness import (
    ON_GPU,
    assert_close,
    normal,
    thorough,
)

pytestmark = pytest.mark.skipif(ON_GPU, reason="needs no GPU, and runs in the suite without one")


def unpartitionable(launch, device, *arrays):
    """Stands in for the kernels, whose interpreter cannot run in a partitioned program.

    Reversing all elements twice would make XLA move a batch that it had to partition by itself.
    """

    def reverse(array):
        return lax.optimization_barrier(array.ravel()[::-1]).reshape(array.shape)

    return launch.on_xla(*map(reverse, map(reverse, arrays)))


def sharded(example, mode, function, devices):
    """A function of the op's arrays, and a mesh and specs that shard their batch."""
    kind = AxisType.Auto if mode == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=devices)
    specs = {name: P() if name == "kernel" else P("data") for name in example.shapes}
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=P("data"))
    return function, {name: NamedSharding(mesh, spec) for name, spec in specs.items()}


_UNSHARDED = {}


def unsharded(example):
    """What a batch of four gives on one device. It is found once, for all the ways to shard."""
    if (key := repr(example)) not in _UNSHARDED:
        options = {} if example in ON_XLA_ALONE else {"implementation": "xla"}
        both = jax.jit(gradients(functools.partial(example, **options)))
        _UNSHARDED[key] = both(example.arrays((4,)))
    return _UNSHARDED[key]


def assert_stays_sharded(example, mode, implementation=None):
    arrays, want = example.arrays((4,)), unsharded(example)
    options = {"implementation": implementation} if implementation else {}
    function = functools.partial(example, **options)
    function, shardings = sharded(example, mode, function, jax.devices("cpu"))
    arrays = jax.device_put(arrays, shardings)
    with jax.set_mesh(shardings[next(iter(arrays))].mesh) if mode != "automatic" else nullcontext():
        compiled = jax.jit(gradients(function)).lower(arrays).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    got = compiled(arrays)
    assert_close(got, want, 2e-5)
    moving = {
        n: g for n, g in got[1].items() if example.differentiable and n not in example.integers
    }
    assert all(g.sharding.is_equivalent_to(shardings[n], g.ndim) for n, g in moving.items())


@every_op
@pytest.mark.parametrize("mode", ["automatic", thorough("explicit"), thorough("shard_map")])
def test_the_kernels_do_not_gather_a_sharded_batch(example, mode, monkeypatch):
    monkeypatch.setattr(lowering, "has_kernels", lambda platform: True)
    monkeypatch.setattr(Launch, "on_batch", unpartitionable)
    assert_stays_sharded(example, mode, "pallas")


@every_op
@pytest.mark.parametrize("implementation", ["xla", thorough(None)])
def test_xla_does_not_gather_a_batch_on_an_explicit_mesh(example, implementation):
    assert_stays_sharded(example, "explicit", implementation)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shared", ["x", "flow"])
@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_a_broadcast_array_leaves_the_other_sharded(kind, shared, implementation, monkeypatch):
    monkeypatch.setattr(lowering, "has_kernels", lambda platform: True)
    monkeypatch.setattr(Launch, "on_batch", unpartitionable)
    example = next(example for example in EXAMPLES if example.op is jd.warp)
    arrays = example.arrays((4,)) | {shared: example.arrays((1,))[shared]}
    want = jax.jit(gradients(functools.partial(example, implementation="xla")))(arrays)
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    specs = {name: NamedSharding(mesh, P() if name == shared else P("data")) for name in arrays}
    arrays = jax.device_put(arrays, specs)
    function = gradients(functools.partial(example, implementation=implementation))
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(arrays).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert_close(compiled(arrays), want, 2e-5)


def assert_any_sharding_gives_the_same(function, arrays, specs, kind=AxisType.Explicit, want=None):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    want = want or jax.jit(gradients(function))(arrays)
    placed = {
        name: jax.device_put(a, NamedSharding(mesh, specs[name])) for name, a in arrays.items()
    }
    with jax.set_mesh(mesh):
        assert_close(jax.jit(gradients(function))(placed), want, 2e-5)


@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize("axis", ["data", "model"])
@pytest.mark.parametrize("op", [jd.depthwise_conv, jd.deform_conv])
def test_parameters_may_be_sharded_on_an_explicit_mesh(op, axis, implementation):
    example = next(example for example in EXAMPLES if example.op is op)
    example = dataclasses.replace(
        example, shapes=example.shapes | {"bias": example.shapes["kernel"][-1:]}
    )
    specs = dict.fromkeys(example.shapes, P("data")) | {
        "kernel": P(None, None, axis),
        "bias": P(axis),
    }
    function = functools.partial(example, implementation=implementation)
    assert_any_sharding_gives_the_same(function, example.arrays((2,)), specs)


@pytest.mark.thorough
@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_every_even_last_axis_may_be_sharded_on_an_explicit_mesh(example):
    arrays = example.arrays((4,))
    specs = {
        name: P(
            None if name == "kernel" else "data",
            *[None] * (a.ndim - 2),
            None if a.shape[-1] % 2 or (example.op is jd.roi_align and name != "x") else "model",
        )
        for name, a in arrays.items()
    }
    for implementation in "xla", None:
        function = functools.partial(example, implementation=implementation)
        assert_any_sharding_gives_the_same(function, arrays, specs, want=unsharded(example))


def test_a_scale_and_a_fill_may_be_sharded_on_an_explicit_mesh():
    def function(arrays):
        y = jd.warp(arrays["x"], arrays["x"], fill_value=arrays["scale"])
        return jd.linen.Normalize(use_scale=True).apply({"params": {"scale": arrays["scale"]}}, y)

    arrays = {"x": normal(0, (2, 3, 4, 2)), "scale": normal(1, (2,))}
    assert_any_sharding_gives_the_same(function, arrays, dict.fromkeys(arrays, P("data")))


@pytest.mark.parametrize("implementation", ["xla", None])
def test_a_depthwise_kernel_s_gradient_is_not_counted_for_each_replica(implementation):
    example = next(example for example in EXAMPLES if example.op is jd.depthwise_conv)
    function, specs = functools.partial(example, implementation=implementation), {"x": P("data")}
    arrays = example.arrays((2,))
    assert_any_sharding_gives_the_same(function, arrays, specs | {"kernel": P()}, AxisType.Auto)
