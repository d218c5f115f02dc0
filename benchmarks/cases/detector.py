"""RT-DETRv2's training step, from `examples/rtdetr` and from transformers.

A step is the noised copies, the model, the matching, the loss, every gradient and an SGD update.
NNX and transformers are optional, so each function imports what it needs.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdeform as jd
from benchmarks.cases import steps
from benchmarks.harness import timing, torch_runtime
from benchmarks.harness.contenders import compiled
from benchmarks.harness.measure import Run, noting_failure
from benchmarks.harness.records import OURS, Result
from examples.rtdetr.boxes import Targets
from examples.rtdetr.config import Config


@dataclasses.dataclass(frozen=True)
class Detector:
    config: Config
    image: tuple[int, int]
    objects: tuple[int, ...]  # in each image of the batch
    padding: int

    def batch(self) -> tuple[np.ndarray, Targets]:
        random, shape = np.random.default_rng(1), (len(self.objects), self.padding)
        images = random.integers(256, size=(shape[0], *self.image, 3), dtype=np.uint8)
        arrays: Any = (
            random.integers(len(self.config.labels), size=shape, dtype=np.int32),
            random.uniform([0.2, 0.2, 0.05, 0.05], [0.8, 0.8, 0.4, 0.4], (*shape, 4)).astype("f"),
            np.arange(self.padding) < np.array(self.objects)[:, None],
        )
        return images, Targets(*arrays)

    def in_flax(self) -> Any:
        """With shapes in place of weights."""
        from flax import nnx

        from examples.rtdetr.model import RTDetr

        return nnx.eval_shape(lambda: RTDetr(self.config, nnx.Rngs(0)))

    def in_transformers(self) -> Any:
        """With random weights."""
        import torch
        import transformers

        ours: Any = self.config
        resnet: Any = {
            "embedding_size": ours.stem,
            "hidden_sizes": list(ours.stage_widths),
            "depths": list(ours.stage_depths),
            "layer_type": "bottleneck" if ours.bottleneck else "basic",
            "out_indices": [2, 3, 4],
        }
        config = transformers.RTDetrV2Config(
            id2label=dict(enumerate(ours.labels)),
            backbone_config=transformers.RTDetrResNetConfig(**resnet),
            freeze_backbone_batch_norms=ours.frozen_norms,
            encoder_in_channels=list(ours.stage_widths[1:]),
            encoder_hidden_dim=ours.encoder_width,
            encoder_ffn_dim=ours.encoder_hidden,
            encoder_attention_heads=ours.encoder_heads,
            hidden_expansion=ours.fusion_expansion,
            d_model=ours.width,
            decoder_in_channels=[ours.encoder_width] * 3,
            decoder_ffn_dim=ours.hidden,
            decoder_attention_heads=ours.heads,
            decoder_layers=ours.layers,
            decoder_n_points=ours.points,
            decoder_method=ours.method,
            num_queries=ours.queries,
            num_denoising=ours.denoising,
        )
        model, random = transformers.RTDetrV2ForObjectDetection(config), np.random.default_rng(0)
        for block in *model.model.encoder.fpn_blocks, *model.model.encoder.pan_blocks:
            del block.bottlenecks[ours.fusion_depth :]  # which its configuration fixes at three
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and not name.endswith("n_points_scale"):
                tensor.copy_(torch.tensor(_draw(random, name, tensor.shape, tensor.shape[1:])))
        return model


@dataclasses.dataclass
class InFlax:
    """Ours, beside the same step with its attention and its matching on XLA."""

    detector: Detector

    def measure(self, run: Run) -> dict[str, Result]:
        ways: dict[str, Any] = {OURS: run.kernels} | ({"our XLA": "xla"} if run.peers else {})
        programs = {name: flax_step(self.detector, run.dtype, way) for name, way in ways.items()}
        random = np.random.default_rng(0)
        weights = [
            _draw(random, jax.tree_util.keystr(path), leaf.shape, leaf.shape[:-1])
            for path, leaf in jax.tree.leaves_with_path(self.detector.in_flax())
        ]
        results = {name: Result("ours" if name == OURS else "peer") for name in ways}
        passes, gradients = {}, {}
        with run.alone():
            arguments = jax.device_put((weights, *self.detector.batch(), np.int32(0)))
            for name, result in results.items():
                with noting_failure(result):
                    work = steps.flax_pass(programs[name], arguments)
                    gradients[name], passes[name] = _norms(work.launch()[2]), [work]
            timing.fill_in(results, passes)
        steps.compare(gradients, results)
        return results


@dataclasses.dataclass
class InTransformers:
    """Eager and compiled, channels last, with autocast. It matches with SciPy, on the host."""

    detector: Detector

    def measure(self, run: Run) -> dict[str, Result]:
        from torch._inductor import config

        # Each of these checks waits for the GPU, and breaks the compiled graph.
        os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"
        config.fallback_random = True  # so that a compiled step draws the eager one's noise
        model = self.detector.in_transformers()
        loss = self.loss(model, run.dtype)
        parameters = dict(model.named_parameters())
        return steps.measure_in_torch(run, " with transformers", loss, parameters, _norms)

    def loss(self, model: Any, dtype: str) -> Callable[[], Any]:
        import torch

        device, (batch, targets) = torch_runtime.device(), self.detector.batch()
        model.train().to(device, memory_format=torch.channels_last)
        images = torch_runtime.channels_last(torch.tensor(batch, device=device))
        labels = [
            {
                "class_labels": torch.tensor(classes[real], device=device).long(),
                "boxes": torch.tensor(boxes[real], device=device),
            }
            for classes, boxes, real in zip(*targets, strict=True)
        ]

        def loss() -> Any:
            with torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32"):
                return model(images / 255, labels=labels).loss

        return loss


def flax_step(detector: Detector, dtype: str, implementation: Any) -> Any:
    """From the model's leaves, a batch and a seed, to the new leaves, loss and gradients."""
    from flax import nnx

    from examples.rtdetr.loss import training_loss

    abstract = detector.in_flax()
    abstract.set_attributes(dtype=jnp.dtype(dtype), implementation=implementation)
    abstract.train()
    shapes, structure = jax.tree.flatten(abstract)

    def step(leaves: list[Array], images: Array, targets: Targets, seed: Array) -> Any:
        model, key = jax.tree.unflatten(structure, leaves), jax.random.key(seed)
        loss, gradients = nnx.value_and_grad(training_loss)(model, images, targets, key)
        params = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - steps.LEARNING_RATE * g, params, gradients))
        return jax.tree.leaves(model), loss, jax.tree.leaves(gradients)

    # The example's loss takes the default, and has no option for it.
    assign = functools.partial(jd.assign, implementation=implementation)
    with mock.patch.object(jd, "assign", assign):
        return compiled(step, shapes, *detector.batch(), np.int32(0))


def _draw(random: Any, name: str, shape: Sequence[int], inputs: Sequence[int]) -> np.ndarray:
    """A random weight, for either side. None is zero, so every part of the model has an effect."""
    noise = random.standard_normal(shape, np.float32)
    if inputs:
        return noise * math.prod(inputs) ** -0.5
    if "bias" in name or "mean" in name:
        return noise * (2 if "sampling_offsets" in name else 0.1)
    return np.exp(noise / 10)  # a norm's scale or variance


def _norms(gradients: Sequence[Any]) -> np.ndarray:
    """Rounding can change the proposals and the matching, and with them a gradient's direction."""
    return np.array([np.linalg.norm(np.ravel(gradient)) for gradient in gradients])


# 16 images with 1 to 16 objects each. The padding holds the fullest image of a data set like COCO.
_R18 = Detector(Config(tuple(map(str, range(80)))), (640, 640), tuple(range(1, 17)), 100)

CASES: dict[str, InFlax | InTransformers] = {
    "rtdetr-v2": InFlax(_R18),
    "rtdetr-v2: transformers": InTransformers(_R18),
}
