"""Whole training steps: the loss, every gradient and an SGD update, in Flax and in torch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array

from benchmarks.cases import depthwise_conv, models
from benchmarks.cases.inputs import along_last
from benchmarks.cases.sampling import PYRAMID
from benchmarks.harness import timing, torch_runtime
from benchmarks.harness.contenders import compiled, with_backward
from benchmarks.harness.measure import Run, judge, noting_failure
from benchmarks.harness.records import OURS, Result

LEARNING_RATE = 0.01
BURST = 10
# Two sides round differently in every layer, and the samples that this moves across a pixel's edge
# change their slope. The ops' own cases hold each result to far less.
_TOLERANCE = 0.1


@dataclasses.dataclass
class Model:
    build: Callable[..., Any]  # from a dtype and the layers
    x: tuple[int, ...]

    def arguments(self, dtype: str) -> tuple[Any, np.ndarray]:
        """The variables and a batch, on the host."""
        x = np.random.default_rng(1).standard_normal(self.x, np.float32).astype(jnp.dtype(dtype))
        init = self.build(dtype, models.PLAIN_LAYERS).init
        return _like_trained(jax.eval_shape(lambda x: init(jax.random.key(0), x), x)), x


@dataclasses.dataclass
class InFlax:
    """Our layers beside plain ones. All updates are compared with the first peer's."""

    model: Model
    # A model's depthwise layers. They are autotuned alone, and the step finds the choices made.
    depthwise: Sequence[depthwise_conv.Case] = ()

    def measure(self, run: Run) -> dict[str, Result]:
        layers = {OURS: models.our_layers(run.kernels)}
        if not self.depthwise:  # whose definition is plain Flax's convolution, in float32
            layers["our XLA"] = models.our_layers("xla")
        layers["plain Flax"] = models.PLAIN_LAYERS
        if self.depthwise:
            with run.alone():
                for case in self.depthwise:
                    _autotune(case, run.dtype)
        arguments = self.model.arguments(run.dtype)
        with ThreadPoolExecutor() as pool:
            programs = {}
            for name, its in layers.items():
                step = flax_step(self.model.build(run.dtype, its))
                programs[name] = pool.submit(compiled, step, *arguments)
                programs[OURS].result()  # so the others find the autotuner's choices made
        results = {name: Result("ours" if name == OURS else "peer") for name in layers}
        passes, after = {}, {}
        with run.alone():
            on_device = jax.device_put(arguments)
            for name, result in results.items():
                with noting_failure(result):
                    work = flax_pass(programs[name].result(), on_device)
                    after[name], passes[name] = jax.device_get(work.launch()), [work]
            timing.fill_in(results, passes)
        before = _flat(jax.tree.leaves(arguments[0]["params"]))
        compare({name: _flat(jax.tree.leaves(p)) - before for name, p in after.items()}, results)
        return results


@dataclasses.dataclass
class InTorch:
    """Eager and compiled, with autocast. The compiled gradients are compared with the eager."""

    model: Model
    deformops: bool = False

    def measure(self, run: Run) -> dict[str, Result]:
        library = " with deformops" if self.deformops else ""
        return measure_in_torch(run, library, *self.loss(run.dtype), _flat)

    def loss(self, dtype: str) -> tuple[Callable[[], Any], dict[str, Any]]:
        """The loss as a function, and the tensors that it trains, by Flax's path."""
        import torch

        from benchmarks.cases import torch_models

        variables, batch = self.model.arguments(dtype)
        device = torch_runtime.device()
        x = torch_runtime.cast(torch.tensor(batch.astype(np.float32), device=device), dtype)
        tensors = {
            name: torch_models.in_torch_layout(name, array).requires_grad_(kind == "params")
            for kind, tree in variables.items()
            for name, array in flatten_dict(tree, sep="/").items()
        }
        model = torch_models.twin(self.model.build(dtype, models.PLAIN_LAYERS), self.deformops)

        def loss() -> Any:
            with torch.autocast(device, x.dtype, enabled=dtype != "float32"):
                y = model(tensors, x).float()
            return ((y - torch.arange(y.shape[-1], device=device) % 2) ** 2).mean()

        return loss, {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}


def measure_in_torch(
    run: Run,
    library: str,
    loss: Callable[[], Any],
    parameters: dict[str, Any],
    summary: Callable[[Sequence[Any]], np.ndarray],
) -> dict[str, Result]:
    """`summary` gives what is compared, from the gradients."""
    import torch

    # The updates add up in place. A rate of 0 does the same work, and leaves the weights alone.
    optimizer = torch.optim.SGD(parameters.values(), lr=0.0)

    def step(loss: Callable[[], Any]) -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    steps = {
        f"torch{library}": functools.partial(step, loss),
        f"torch.compile{library}": functools.partial(step, torch.compile(loss)),
    }
    with ThreadPoolExecutor(1) as pool:
        warmed = {name: pool.submit(torch_runtime.warm_up, s) for name, s in steps.items()}
    results = {name: Result("peer") for name in steps}
    passes, gradients = {}, {}
    with run.alone():
        torch_runtime.best_settings()
        for name, result in results.items():
            with noting_failure(result):
                warmed[name].result()
                torch.manual_seed(0)  # for a loss that draws noise
                steps[name]()
                gradients[name] = summary([p.grad.cpu().numpy() for p in parameters.values()])
                passes[name] = [torch_runtime.as_pass(steps[name], BURST)]
        timing.fill_in(results, passes)
    compare(gradients, results)
    return results


def flax_step(model: Any) -> Callable[[Any, Array], Any]:
    """From the variables and a batch, to the new parameters."""

    def loss(params: Any, variables: Any, x: Array) -> Array:
        y = model.apply({**variables, "params": params}, x).astype(jnp.float32)
        return jnp.mean((y - along_last(jnp.arange(y.shape[-1]) % 2, y)) ** 2)

    def step(variables: Any, x: Array) -> Any:
        gradients = jax.grad(loss)(variables["params"], variables, x)
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, variables["params"], gradients)

    return step


def flax_pass(program: Any, arguments: Any) -> timing.Pass:
    scratch = program.memory_analysis().temp_size_in_bytes
    launch = functools.partial(program, *arguments)
    return timing.Pass(launch, jax.block_until_ready, lambda: scratch, BURST)


def _autotune(case: depthwise_conv.Case, dtype: str) -> None:
    shapes = jax.eval_shape(functools.partial(case.inputs, dtype))
    compiled(functools.partial(with_backward, case.xla), {**shapes, "y": shapes["x"]})


def _like_trained(shapes: Any) -> Any:
    """Random variables. A fresh layer's offsets would be regular, which flatters the caches."""
    random = np.random.default_rng(0)

    def draw(path: Any, array: Any) -> np.ndarray:
        layer, name = (key.key for key in path[-2:])
        noise = random.standard_normal(array.shape, np.float32)
        if name == "kernel":
            return noise * math.prod(array.shape[:-1]) ** -0.5 / 2
        if name == "bias" and layer in ("offset", "sampling_offsets"):
            return 2 * noise
        return np.full(array.shape, name.endswith(("scale", "var")), np.float32)

    return jax.tree.map_with_path(draw, shapes)


def _flat(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def compare(updates: dict[str, np.ndarray], results: dict[str, Result]) -> None:
    """Checks each against the first peer that ran. With no such peer, all stay unchecked."""
    reference = next((name for name in updates if name != OURS), None)
    for name, update in updates.items():
        if reference and name != reference:
            want = updates[reference]
            distance = float(np.linalg.norm(update - want) / np.linalg.norm(want))
            with noting_failure(results[name]):
                judge(name, results[name], [("the update", distance)], _TOLERANCE)


_RESNET = Model(models.ResNet, (2, 800, 1344, 3))
_ENCODER = Model(
    functools.partial(models.Encoder, levels=PYRAMID), (2, sum(map(math.prod, PYRAMID)), 256)
)
_CONVNEXT = Model(models.ConvNeXt, (128, 224, 224, 3))
_CONVNEXT_WINDOWS = [
    depthwise_conv.Case((128, 56 >> stage, 56 >> stage, 96 << stage), 7) for stage in range(4)
]

# A name's part after the colon is the package that the case needs.
CASES: dict[str, InFlax | InTorch] = {
    "resnet-50": InFlax(_RESNET),
    "resnet-50: torchvision": InTorch(_RESNET),
    "detr-6-layers": InFlax(_ENCODER),
    "detr-6-layers: torch": InTorch(_ENCODER),
    "detr-6-layers: deformops": InTorch(_ENCODER, deformops=True),
    "convnext-t": InFlax(_CONVNEXT, _CONVNEXT_WINDOWS),
    "convnext-t: torch": InTorch(_CONVNEXT),
}
