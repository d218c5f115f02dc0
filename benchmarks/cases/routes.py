"""Each route on a case that takes it by default, beside the others that could take that case."""

import dataclasses

from benchmarks.cases import deform_conv, depthwise_conv, sampling
from benchmarks.cases.stress import measure_each
from benchmarks.harness import route
from benchmarks.harness.measure import OpCase, Run
from benchmarks.harness.records import Result


@dataclasses.dataclass
class Routes:
    case: OpCase
    names: tuple[str, ...]  # the first is the default's

    def measure(self, run: Run) -> dict[str, Result]:
        runs = [
            dataclasses.replace(run, kernels=route.forcing(name, run.kernels))
            for name in self.names
        ]
        return measure_each(
            {name: (self.case, own) for name, own in zip(self.names, runs, strict=True)}
        )


CASES = {
    "rcnn-c3": Routes(deform_conv.LARGE_BATCHES["rcnn-c3"], ("fused", "columns")),
    "detr-encoder": Routes(sampling.ATTENTION["detr-encoder"], ("products", "shared-memory")),
    "edvr": Routes(deform_conv.LARGE_BATCHES["edvr"], ("products", "shared-memory")),
    # A small decoder, a spatial transformer's many crops, and features that are warped at full HD.
    "detr-decoder": Routes(
        sampling.Attention(2, sampling.PYRAMID, 300), ("products", "shared-memory")
    ),
    "crops": Routes(sampling.Warp((32768, 7, 7, 64)), ("products", "shared-memory")),
    "full-hd": Routes(sampling.Warp((1, 1080, 1920, 64)), ("products", "shared-memory")),
    "rgba": Routes(sampling.Warp((16, 512, 512, 4)), ("shared-memory", "products")),
    "convnext-s1": Routes(
        depthwise_conv.WINDOWS_TO_7["convnext-s1"], ("tensor-cores", "registers")
    ),
    "mobilenet-3": Routes(
        depthwise_conv.WINDOWS_TO_7["mobilenet-3"], ("both-gradients", "registers")
    ),
    "causal-4-silu": Routes(
        depthwise_conv.CAUSAL["causal-4-silu"], ("through-activation", "both-gradients")
    ),
}
