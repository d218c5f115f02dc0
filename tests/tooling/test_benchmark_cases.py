"""The benchmark's checks, and that its peers and models compute what ours do. Nothing is timed."""

import contextlib
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from benchmarks.cases import (
    deform_conv,
    depthwise_conv,
    detection,
    first_steps,
    memory_bound,
    models,
    resampling,
    roi_align,
    routes,
    sampling,
    steps,
    stress,
)
from benchmarks.harness import measure, route, timing, torch_runtime
from benchmarks.harness.contenders import Jax, Torch, installed, with_backward
from benchmarks.harness.records import OUR_KERNELS, OURS, Result
from jaxdeform._runtime.device import H100
from jaxdeform._runtime.op import Kernels
from tests.support.harness import ON_GPU

LEVELS = (6, 7), (3, 4)
CASES = {
    "conv": deform_conv.Case((2, 7, 6, 8), 4, stride=2, offset_groups=2),
    "grouped conv": deform_conv.Case((1, 5, 6, 8), 4, groups=2, with_deformops=True),
    "aggregate": sampling.Aggregate((2, 5, 6, 8), 2),
    "encoder": sampling.Attention(2, LEVELS, heads=2, depth=4),
    "decoder": sampling.Attention(2, LEVELS, 5, heads=2, depth=4),
    "volume": sampling.Warp((1, 5, 6, 7, 1)),
    "image": sampling.Warp((2, 6, 7, 3)),
    "pyramid": roi_align.Case(2, 40, 2, 3, (8, 16, 32), (512, 640)),
    "one map": roi_align.Case(2, 40, 3, 2, (16,), (48, 64)),
    "depthwise": depthwise_conv.Case((2, 7, 6, 4), 3, stride=2),
    "dilated": depthwise_conv.Case((2, 7, 6, 4), 3, dilation=2),
    "15x15": depthwise_conv.Case((1, 9, 10, 2), 15),
    "causal": depthwise_conv.Case((2, 9, 4), 4, causal_silu=True),
    "packed": depthwise_conv.Packed((2, 19, 4), 4, length=5),
    "flow": sampling.Flow((2, 6, 7, 3)),
    "splat": resampling.Splat((2, 6, 7, 3)),
    "resize": resampling.Resize((2, 3, 4, 2), (6, 16)),
    "linear": resampling.Spline((6, 7), 1),
    "cubic": resampling.Spline((9,), 3),
    "ocr": dataclasses.replace(memory_bound.BLOCKS["ocr"], x=(2, 8, 3, 4)),
    "between": memory_bound.Between(
        dataclasses.replace(memory_bound.BLOCKS["unfold-3"], x=(2, 4, 3, 2))
    ),
}
MODELS = {
    "resnet": steps.Model(
        functools.partial(models.ResNet, stages=((4, 1), (4, 2))), (2, 24, 32, 3)
    ),
    "encoder": steps.Model(functools.partial(models.Encoder, levels=LEVELS, depth=1), (2, 54, 16)),
    "convnext": steps.Model(
        functools.partial(models.ConvNeXt, stages=((4, 1), (8, 1))), (2, 16, 24, 3)
    ),
}


@pytest.fixture(autouse=True)
def stand_in_clocks(monkeypatch):
    monkeypatch.setattr(timing, "kernel_times", lambda _: [("first", 2.0), ("second", 3.0)])
    monkeypatch.setattr(timing, "_wall_seconds", lambda work: work.seconds() * 0 + 8e-6)
    monkeypatch.setattr(torch_runtime, "scratch_bytes", lambda _: 0)


def run(dtype="float32"):
    return measure.Run(dtype, "xla", True, contextlib.nullcontext)


def upsampling(*ways):
    return dataclasses.replace(memory_bound.UPSAMPLE["fpn"], x=(1, 3, 5, 8), ways=ways)


def sloppy(x):
    return 1.01 * memory_bound.broadcast(x)


def broken(x):
    raise RuntimeError("no such kernel")


def test_a_case_is_checked_and_timed_whatever_its_peers_do():
    results = upsampling(sloppy, broken).measure(run())
    assert results[OURS].device_us == [5, 5] and results[OURS].wall_us == [8, 8]
    assert results[OURS].error == results["our XLA"].error == 0
    wrong, absent = results["jax.numpy, sloppy"], results["jax.numpy, broken"]
    assert "is wrong" in wrong.failure and wrong.device_us == [5, 5] and wrong.error is None
    assert absent == Result("peer", failure="RuntimeError: no such kernel")
    # 480 bytes in and 1920 out, each way.
    assert results["copy floor"].device_us == pytest.approx([2400 / 3e6, 4800 / 3e6])


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_result_of_ours_ends_the_case(factor):
    def op(x, implementation):
        return x * (factor if implementation == "pallas" else 1)

    with pytest.raises(ArithmeticError, match="jaxdeform is wrong"):
        memory_bound.Case((4,), op, []).measure(
            measure.Run("float32", "pallas", False, run().alone)
        )


def test_a_full_gpu_is_not_held_against_a_peer():
    with pytest.raises(RuntimeError), measure.noting_failure(Result("peer")):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1GiB")


def test_what_is_autotuned_alone_does_not_compile_beside_others():
    traced = []
    shapes = dict.fromkeys("xy", jax.ShapeDtypeStruct((2,), "float32"))
    with ThreadPoolExecutor() as pool:
        ready = Jax("peer", lambda x: traced.append(x) or x, "alone").prepare(shapes, pool)
    assert not traced
    ready(dict.fromkeys("xy", np.ones(2, "float32")))
    assert traced


# float32 holds a peer closest. One case of each class then takes its branches for 16 bits.
IN_16_BITS = (
    *("grouped conv", "aggregate", "decoder", "image", "one map", "causal", "packed"),
    *("flow", "splat", "resize", "cubic", "ocr", "between"),
)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in CASES), *((n, "bfloat16") for n in IN_16_BITS)],
)
def test_every_peer_passes_its_check(name, dtype):
    results = CASES[name].measure(run(dtype))
    peers = [result for result in results.values() if result.role == "peer"]
    assert {name: r.failure for name, r in results.items() if r.failure} == {}
    assert peers and all(peer.error is not None and peer.device_us for peer in peers)


@pytest.mark.thorough
@pytest.mark.parametrize("case", [detection.Nms(2, 100, 0.5), detection.Assign(3, 9, 4)], ids=str)
def test_every_peer_finds_the_same_boxes_and_matches(case):
    results = case.measure(run())
    assert len(results) > 2 and all(r.error == 0 and r.wall_us == [8] for r in results.values())


@pytest.mark.parametrize("name", ["conv", "image", "causal"])
def test_a_torch_peer_is_held_to_our_tolerance(name):
    pytest.importorskip("torchvision")
    problem = CASES[name].problem("bfloat16")
    peer = next(other for other in problem.others.values() if isinstance(other, Torch))
    sloppy = dataclasses.replace(peer, function=lambda *inputs: 1.03 * peer.function(*inputs))
    problem = dataclasses.replace(problem, others={"right": peer, "wrong": sloppy})
    with ThreadPoolExecutor() as pool:
        contest, draw = (
            measure.Contest(problem, run("bfloat16"), pool),
            measure.drawing(problem, pool),
        )
    results, _ = contest.check(draw())
    assert results["right"].error < 1e-2 and "is wrong" in results["wrong"].failure


@pytest.mark.thorough
def test_every_spread_of_offsets_is_checked():
    names = stress.OFFSETS["rcnn-c4"].cases
    cases = {name: dataclasses.replace(CASES["grouped conv"], spread=name) for name in names}
    results = stress.Variations(cases).measure(run())
    assert list(results) == list(names)
    assert all(result.error < 2e-3 for result in results.values())


@pytest.mark.thorough
def test_every_spread_of_boxes_is_checked():
    names = stress.BOXES["thousand-boxes"].cases
    cases = {name: dataclasses.replace(CASES["pyramid"], spread=name) for name in names}
    results = stress.Variations(cases).measure(run())
    assert list(results) == list(names)
    assert all(result.error < 2e-3 for result in results.values())
    assert np.ptp(cases["one spot"].inputs("float32")["boxes"], axis=1).max() < 1.01


def test_boxes_get_no_gradient():
    problem = CASES["one map"].problem("float32")
    both = functools.partial(with_backward, functools.partial(problem.op, implementation="xla"))
    assert jax.eval_shape(both, measure.shapes_of(problem)).keys() == {"y", "x16"}


@pytest.mark.thorough
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_plain_flax_has_the_same_model(model):
    results = steps.InFlax(model).measure(run())
    assert results["plain Flax"].error < 1e-2 and results["plain Flax"].wall_us == [8]


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_torch_has_the_same_model(model, monkeypatch):
    pytest.importorskip("torchvision")
    from benchmarks.cases import torch_models

    monkeypatch.setattr(steps, "LEARNING_RATE", 1e6)  # so that rounding leaves the gradient whole
    variables, x = model.arguments("float32")
    after = jax.jit(steps.flax_step(model.build("float32", models.PLAIN_LAYERS)))(variables, x)
    gradients = jax.tree.map(lambda a, b: (a - np.asarray(b)) / 1e6, variables["params"], after)
    limit = 0.05 if ON_GPU else 1e-3  # where torch multiplies in TF32
    for deformops in {False, installed("deformops")}:
        loss, parameters = steps.InTorch(model, deformops).loss("float32")
        loss().backward()
        for name, gradient in flatten_dict(gradients, sep="/").items():
            want = torch_models.in_torch_layout(name, gradient)
            assert (parameters[name].grad - want).norm() <= limit * want.norm(), name


@pytest.mark.parametrize("name", routes.CASES)
def test_a_route_s_case_takes_it_by_default_and_can_take_the_others(name):
    problem, (default, *others) = (
        routes.CASES[name].case.problem("bfloat16"),
        routes.CASES[name].names,
    )

    def taken(forced):
        function = functools.partial(problem.op, implementation=Kernels(H100, forced))
        return route.taken(function, jax.eval_shape(problem.inputs))

    assert default in taken(None)
    assert all(other in taken(other) and default not in taken(other) for other in others)


def test_every_route_is_timed():
    assert {name for case in routes.CASES.values() for name in case.names} == set(route.NAMES)


def test_a_route_that_a_case_cannot_take_ends_it():
    run = measure.Run("float32", Kernels(route="tensor-cores"), False, contextlib.nullcontext)
    with pytest.raises(ValueError, match="cannot go by tensor-cores"):
        CASES["conv"].measure(run)


def test_the_kernels_are_timed_beside_a_default_call_that_takes_xla(kernels):
    run = measure.Run("float32", None, False, contextlib.nullcontext)
    assert list(CASES["ocr"].measure(run))[:2] == [OURS, OUR_KERNELS]
    assert OUR_KERNELS not in CASES["between"].measure(run)


def test_the_wait_for_a_first_step_includes_its_lowering():
    lowering, whole = first_steps.seconds(MODELS["encoder"], OURS, "float32")
    assert 0 < lowering < whole
