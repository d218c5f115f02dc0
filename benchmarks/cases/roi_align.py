"""Cases and peers for `roi_align`, as torchvision's detectors call it."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

import jaxdeform as jd
from benchmarks.cases import plain
from benchmarks.cases.inputs import along_last, normal, uniform
from benchmarks.harness import torch_runtime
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

Spread = Literal["usual", "one spot", "one pixel", "whole image"]
_SAMPLING_RATIO = 2
_SIDES = 16, 640  # in pixels, between which the usual boxes' are log-uniform


@dataclasses.dataclass
class Case(OpCase):
    images: int
    boxes: int  # on each image
    size: int
    channels: int
    strides: tuple[int, ...] = (4, 8, 16, 32)
    image: tuple[int, int] = (800, 1344)
    spread: Spread = "usual"

    def problem(self, dtype: str) -> Problem:
        others: dict[str, Contender] = {"jax.numpy": Jax("peer", self.jax_numpy)}
        if len(self.strides) > 1:
            copying = functools.partial(self.jax_numpy, copy=True)
            others["jax.numpy, joined in memory"] = Jax("peer", copying)
        if installed("torchvision"):
            peer = self.torchvision, self.for_torchvision
            others["torchvision"] = with_torch_positions(*peer, dtype)
            if dtype != "float32":
                others["torchvision, float32"] = Torch(*peer, dtype="float32")
        return Problem(functools.partial(self.inputs, dtype), self.op, others)

    def inputs(self, dtype: str) -> Arrays:
        def level(stride: int) -> Array:
            size = (length // stride for length in self.image)
            return normal(stride, (self.images, *size, self.channels), dtype)

        return {"boxes": self._boxes(), **{f"x{stride}": level(stride) for stride in self.strides}}

    def _boxes(self) -> Array:
        pairs = self.images, self.boxes, 2
        share = uniform(0, pairs)
        image = along_last(self.image[::-1], share)
        if self.spread == "usual":
            low, high = map(math.log2, _SIDES)
            octave = low + (high - low) * uniform(1, (*pairs[:2], 1))
            centre, sides = share * image, 2 ** (octave + uniform(2, pairs) - 0.5)
        else:  # the same box, give or take a pixel
            side = {"one spot": 100, "one pixel": 1, "whole image": max(self.image)}[self.spread]
            centre, sides = image / 2 + share, jnp.full(pairs, side)
        corners = centre - sides / 2, centre + sides / 2
        return jnp.concatenate([corner.clip(0, image) for corner in corners], -1)

    def _maps(self, arrays: Arrays) -> list[Any]:
        return [arrays[f"x{stride}"] for stride in self.strides]

    def op(self, boxes: Array, implementation: Any, **maps: Array) -> Array:
        return jd.roi_align(
            self._maps(maps),
            boxes,
            self.size,
            spatial_scale=[1 / stride for stride in self.strides],
            sampling_ratio=_SAMPLING_RATIO,
            aligned=False,
            implementation=implementation,
        )

    def jax_numpy(self, boxes: Array, copy: bool = False, **maps: Array) -> Array:
        pooling = self.strides, self.size, _SAMPLING_RATIO
        return plain.roi_align(self._maps(maps), boxes, *pooling, copy)

    def for_torchvision(self, boxes: Any, **maps: Any) -> list[Any]:
        return [boxes, *map(torch_runtime.channels_first, self._maps(maps))]

    def torchvision(self, boxes: Any, *maps: Any) -> Any:
        from torchvision.ops import MultiScaleRoIAlign

        named = {str(stride): x for stride, x in zip(self.strides, maps, strict=True)}
        pool = MultiScaleRoIAlign(list(named), self.size, _SAMPLING_RATIO)
        y = pool(named, list(boxes), [self.image] * self.images)
        return y.unflatten(0, boxes.shape[:2]).movedim(2, 1)  # a view, with the channels second


CASES = {
    "box-head": Case(2, 512, 7, 256),
    "mask-head": Case(8, 128, 14, 256),
    "c4-head": Case(2, 512, 14, 1024, (16,)),
}
