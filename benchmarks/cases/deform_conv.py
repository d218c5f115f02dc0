"""Deformable convolution's cases, which are layers of published models, and its peers."""

import dataclasses
import functools
from typing import Any

from jax import Array, lax

import jaxdeform as jd
from benchmarks.cases import plain
from benchmarks.cases.inputs import Spread, normal, window_offsets
from benchmarks.harness.contenders import (
    Arrays,
    Contender,
    Jax,
    Problem,
    Torch,
    installed,
    with_torch_positions,
)
from benchmarks.harness.measure import OpCase
from benchmarks.harness.records import ORDINARY
from benchmarks.harness.torch_runtime import channels_first


@dataclasses.dataclass
class Case(OpCase):
    x: tuple[int, int, int, int]
    features: int
    size: int = 3
    stride: int = 1
    groups: int = 1
    offset_groups: int = 1
    spread: Spread = "usual"
    with_deformops: bool = False  # which takes ten minutes to tune itself to each shape and dtype

    def problem(self, dtype: str) -> Problem:
        op = functools.partial(jd.deform_conv, strides=self.stride, padding=self.size // 2)
        jax_numpy = functools.partial(plain.deform_conv, stride=self.stride)
        others: dict[str, Contender] = {"jax.numpy": Jax("peer", jax_numpy)}
        if installed("torchvision"):
            others["torchvision"] = with_torch_positions(self.torchvision, _for_torchvision, dtype)
        if self.with_deformops and installed("deformops"):
            others["deformops"] = Torch(self.deformops, self.for_deformops, channels_first=False)
        if dtype != "float32":
            others[ORDINARY] = Jax("limit", self.ordinary)
        return Problem(functools.partial(self.inputs, dtype), op, others)

    def inputs(self, dtype: str) -> Arrays:
        depth = self.x[-1] // self.groups
        kernel = self.size, self.size, depth, self.features
        offset = window_offsets(self.spread, self.x, self.offset_groups, self.size, self.stride)
        return {
            "x": normal(0, self.x, dtype),
            "offset": offset.astype(dtype),
            "kernel": normal(2, kernel, dtype, depth**-0.5 / self.size),
            "mask": normal(3, (*offset.shape[:3], offset.shape[3] // 2), dtype),
        }

    def torchvision(self, x: Any, offset: Any, kernel: Any, mask: Any) -> Any:
        from torchvision.ops import deform_conv2d

        return deform_conv2d(x, offset, kernel, None, self.stride, self.size // 2, mask=mask)

    def for_deformops(self, x: Any, offset: Any, kernel: Any, mask: Any) -> list[Any]:
        taps = *mask.shape[:3], self.offset_groups, self.size**2
        kernel = kernel.permute(3, 2, 0, 1).contiguous()
        return [x, offset.reshape(*taps, 2), kernel, mask.reshape(taps)]

    def deformops(self, x: Any, offset: Any, kernel: Any, mask: Any) -> Any:
        from deformops.registry import conv

        window = {"stride": (self.stride,) * 2, "padding": (self.size // 2,) * 2}
        groups = {"groups": self.groups, "offset_groups": self.offset_groups}
        return conv(x, offset, kernel, mask=mask, **window, **groups)

    def ordinary(self, x: Array, kernel: Array, **_: Array) -> Array:
        return lax.conv_general_dilated(
            x,
            kernel,
            (self.stride,) * 2,
            [(self.size // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
        )


def _for_torchvision(x: Any, offset: Any, kernel: Any, mask: Any) -> list[Any]:
    kernel = kernel.permute(3, 2, 0, 1).contiguous()
    return [channels_first(x), channels_first(offset), kernel, channels_first(mask)]


LARGE_BATCHES = {
    "rcnn-c3": Case((8, 100, 168, 128), 128),
    "rcnn-c4": Case((8, 50, 84, 256), 256),
    "rcnn-c5": Case((8, 25, 42, 512), 512),
    "rcnn-c4-down": Case((8, 100, 168, 256), 256, stride=2),
    "resnext-c4": Case((8, 50, 84, 512), 512, groups=32),
    "centernet": Case((16, 128, 128, 64), 64, with_deformops=True),
    "edvr": Case((32, 64, 64, 64), 64, offset_groups=8),
    "basicvsr": Case((1, 180, 320, 128), 64, offset_groups=16),
    "birefnet-k7": Case((2, 128, 128, 64), 256, size=7),
}
BATCH_2 = {
    "batch2-c4": Case((2, 50, 84, 256), 256),
    "batch2-c5": Case((2, 25, 42, 512), 512),
}
