"""The example's RT-DETRv2 beside transformers', on the same random weights.

The gradients come from the benchmark's step, so that one compiled program checks both.
"""

import contextlib
import copy
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from benchmarks.cases import detector
from benchmarks.harness import measure, timing, torch_runtime
from benchmarks.harness.records import OURS
from examples.rtdetr import denoising, loss
from examples.rtdetr.boxes import Predictions
from examples.rtdetr.config import Config, from_transformers
from examples.rtdetr.model import detect
from tests.support.harness import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.numpy import load_file  # noqa: E402

from examples.rtdetr import pretrained  # noqa: E402

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.usefixtures("broadcasting"),
    pytest.mark.xdist_group("rtdetr model"),
]

SIZES = {"stem": 8, "stage_widths": (8, 12, 16, 20), "stage_depths": (1, 1, 1, 1)}
SIZES |= {"encoder_width": 8, "encoder_hidden": 12, "encoder_heads": 2}
SIZES |= {"width": 16, "hidden": 12, "heads": 2, "layers": 2, "points": 2}
CONFIG = Config(("a", "b", "c"), **SIZES, fusion_depth=1, queries=12, denoising=7)
# At this width the outermost anchors are too near the edge to be used. Two groups of noised copies
# fit, with slots left over, and one image has no objects.
TINY = detector.Detector(CONFIG, (32, 416), (3, 0, 1), 5)
flax_step = functools.cache(detector.flax_step)


def port(original, folder):
    """As `from_folder` does, but for a model with fewer blocks than a config.json can describe."""
    original.save_pretrained(folder)
    model, weights = TINY.in_flax(), load_file(folder / "model.safetensors")
    jd.convert.load(model, weights, rename=pretrained.RENAME)
    return model


def test_outputs_and_detections(tmp_path):
    """With the other kind of backbone, of norm and of sampling than the gradients' test has."""
    fields = {"bottleneck": True, "frozen_norms": False, "stage_widths": (16, 20, 24, 28)}
    fields |= {"stage_depths": (1, 2, 1, 1), "fusion_expansion": 1.0, "method": "discrete"}
    fields |= {"fusion_depth": 3}
    case = dataclasses.replace(TINY, config=dataclasses.replace(CONFIG, **fields), image=(64, 96))
    original, (images, _) = case.in_transformers().eval(), case.batch()
    original.save_pretrained(tmp_path)
    model = pretrained.from_folder(tmp_path)
    assert model.config == case.config
    model.eval()
    found, detections = jax.jit(lambda m, x: (m(x).found, detect.__wrapped__(m, x)))(model, images)

    with torch.no_grad():
        want = original(torch.tensor(images).movedim(-1, 1) / 255)
    for got, proposed, layers in [
        (found.logits, want.enc_topk_logits, want.intermediate_logits),
        (found.boxes, want.enc_topk_bboxes, want.intermediate_reference_points),
    ]:
        assert_close(got, torch.cat([proposed[None], layers.transpose(0, 1)]).numpy(), 1e-5)
    wanted = transformers.RTDetrImageProcessor().post_process_object_detection(want, threshold=0)
    for got, name in zip(detections, ["scores", "labels", "boxes"], strict=True):
        assert_close(got, np.stack([image[name] for image in wanted]), 1e-5)


def test_a_bottleneck_as_wide_as_the_stem_has_no_projection(tmp_path):
    config = dataclasses.replace(CONFIG, bottleneck=True, fusion_depth=3)
    dataclasses.replace(TINY, config=config).in_transformers().save_pretrained(tmp_path)
    assert pretrained.from_folder(tmp_path).backbone.stages[0].layers[0].shortcut is None


def test_a_config_that_the_model_cannot_follow_is_named():
    theirs = transformers.RTDetrV2Config(id2label={1: "a", 2: "b"}).to_json_string(use_diff=False)
    assert from_transformers(json.loads(theirs)).labels == ("class 0", "a")
    with pytest.raises(ValueError, match="encoder_layers=2, but only 1 works"):
        from_transformers(json.loads(theirs) | {"encoder_layers": 2})


def test_the_matching():
    """One image has more objects than there are queries."""
    from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

    _, targets = dataclasses.replace(TINY, objects=(9, 0, 14), padding=15).batch()
    random = np.random.default_rng(0)
    logits, boxes = random.normal(0, 3, (2, 3, 12, 3)), random.uniform(0.1, 0.6, (2, 3, 12, 4))
    found = Predictions(logits.astype("f"), boxes.astype("f"))
    rows, matched = jax.device_get(jax.jit(loss.match)(found, targets))

    matcher = RTDetrHungarianMatcher(transformers.RTDetrV2Config())
    labels = [
        {"class_labels": torch.tensor(classes[real]).long(), "boxes": torch.tensor(boxes[real])}
        for classes, boxes, real in zip(*targets, strict=True)
    ]
    for layer, (logits, boxes) in enumerate(zip(*map(torch.tensor, found), strict=True)):
        for image, pairs in enumerate(matcher({"logits": logits, "pred_boxes": boxes}, labels)):
            columns = np.flatnonzero(matched[layer, image])
            got = sorted(zip(rows[layer, image, columns], columns, strict=True))
            assert got == list(zip(*(side.tolist() for side in pairs), strict=True))


def give_torch_our_noise(monkeypatch, seed):
    """Its copies are the first of ours, which has a static number."""
    drawn = jax.jit(denoising.draw, static_argnums=(1, 2))(jax.random.key(seed), (3, 14), 3)
    changes, labels, moves = (torch.tensor(np.asarray(array)[:, :12]) for array in drawn)
    floats, integers = iter([1.0 - changes.float(), moves.abs()]), iter([labels, (moves > 0).int()])
    monkeypatch.setattr(torch, "rand_like", lambda *_, **__: next(floats))
    monkeypatch.setattr(torch, "randint_like", lambda *_, **__: next(integers))


@pytest.mark.parametrize("objects", [TINY.objects, (0, 0, 0)], ids=["objects", "none"])
def test_the_loss_and_its_gradients(objects, tmp_path, monkeypatch):
    if any(objects):  # before this version, its last layer also matched the noised copies
        pytest.importorskip("transformers", minversion="5.18")
    case = dataclasses.replace(TINY, objects=objects)
    original = case.in_transformers()
    model, gradients = port(original, tmp_path / "weights"), copy.deepcopy(original)
    step = flax_step(TINY, "float32", "xla")
    _, got_loss, got = step(jax.tree.leaves(model), *case.batch(), np.int32(5))

    give_torch_our_noise(monkeypatch, 5)
    monkeypatch.setattr(torch_runtime, "device", lambda: "cpu")
    want_loss = detector.InTransformers(case).loss(original, "float32")()
    want_loss.backward()
    assert float(got_loss) == pytest.approx(want_loss.item(), rel=1e-5)

    # Saved as if they were weights, torch's gradients load in our layouts.
    for slot, weight in zip(gradients.parameters(), original.parameters(), strict=True):
        slot.data = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
    want = nnx.state(port(gradients, tmp_path / "gradients"), nnx.Param)
    # Some are zero but for rounding, such as that of the bias of attention's keys.
    floor = 1e-6 * max(map(np.linalg.norm, jax.tree.leaves(want)))
    for ours, (path, theirs) in zip(got, jax.tree.leaves_with_path(want), strict=True):
        distance = np.linalg.norm(np.subtract(ours, theirs))
        assert distance <= 1e-3 * np.linalg.norm(theirs) + floor, jax.tree_util.keystr(path)


def test_the_benchmark_runs_both_sides(monkeypatch):
    """With stand-ins for the clocks, and for torch's compiler, which takes minutes."""
    monkeypatch.setattr(timing, "kernel_times", lambda _: [("kernel", 2.0)])
    monkeypatch.setattr(timing, "_wall_seconds", lambda work: work.seconds() * 0 + 8e-6)
    monkeypatch.setattr(torch_runtime, "scratch_bytes", lambda _: 0)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(detector, "flax_step", flax_step)
    run = measure.Run("float32", "xla", True, contextlib.nullcontext)
    results = detector.InFlax(TINY).measure(run) | detector.InTransformers(TINY).measure(run)
    assert {name: result.failure for name, result in results.items() if result.failure} == {}
    assert [result.wall_us for result in results.values()] == [[8]] * 4
    assert results[OURS].error < 1e-5  # on a GPU, two runs of XLA differ in their last bits


@pytest.mark.parametrize("setting", [{"normalize_before": True}, {"model_type": "rt_detr"}])
def test_a_setting_that_the_model_lacks_is_refused(setting):
    theirs = json.loads(transformers.RTDetrV2Config(num_labels=3).to_json_string())
    assert from_transformers(theirs).stage_depths == (3, 4, 6, 3)
    with pytest.raises(ValueError, match=f"config.json has {next(iter(setting))}="):
        from_transformers(theirs | setting)
