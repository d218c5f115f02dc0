"""Deformable convolution's cases, which are layers of published models, and its peers."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import jaxdeform as jd
from benchmarks import offsets, plain
from benchmarks.contenders import (
    Jax,
    Problem,
    Torch,
    installed,
    normal,
    with_atomics,
    with_torch_positions,
)


@dataclasses.dataclass
class Case:
    x: tuple[int, int, int, int]
    features: int
    size: int = 3
    stride: int = 1
    groups: int = 1
    offset_groups: int = 1
    spread: offsets.Spread = "usual"

    def problem(self, dtype: str) -> Problem:
        images, height, width, channels = self.x
        places = images, -(-height // self.stride), -(-width // self.stride)
        samples, inputs = self.offset_groups * self.size**2, channels // self.groups
        kernel = self.size, self.size, inputs, self.features
        offset = offsets.for_window(self.spread, self.x, self.offset_groups, self.size, self.stride)
        arrays = {
            "x": normal(0, self.x, dtype),
            "offset": jnp.asarray(offset, dtype),
            "kernel": normal(2, kernel, dtype, inputs**-0.5 / self.size),
            "mask": normal(3, (*places, samples), dtype),
        }
        op = functools.partial(jd.deform_conv, strides=self.stride, padding=self.size // 2)
        others: dict[str, Jax | Torch] = {"jax.numpy": Jax("peer", self.jax_numpy)}
        if installed("torchvision"):
            layouts = dict.fromkeys(["x", "offset", "mask", "y"], (0, 3, 1, 2))
            layouts["kernel"] = (3, 2, 0, 1)
            others["torchvision"] = with_torch_positions(self.torchvision, layouts, dtype)
        others |= with_atomics(op, channels // self.offset_groups)
        others["our XLA"] = Jax("other", functools.partial(op, implementation="xla"))
        others["ordinary convolution"] = Jax("limit", self.ordinary)
        return Problem(arrays, op, others)

    def jax_numpy(self, x: Array, offset: Array, kernel: Array, mask: Array) -> Array:
        samples = plain.window_samples(x, offset, mask, self.size, self.stride).astype(x.dtype)
        places, taps = samples.shape[:3], self.size**2
        if self.groups == 1:  # reorder the kernel, not the columns
            kernel = kernel.reshape(taps, self.offset_groups, -1, self.features).swapaxes(0, 1)
            return samples.reshape(*places, -1) @ kernel.reshape(-1, self.features)
        columns = samples.swapaxes(3, 4).reshape(*places, taps, self.groups, -1)
        kernel = kernel.reshape(taps, -1, self.groups, self.features // self.groups)
        return jnp.einsum("nhwkgc,kcgf->nhwgf", columns, kernel).reshape(*places, -1)

    def torchvision(self, x: Any, offset: Any, kernel: Any, mask: Any) -> Any:
        from torchvision.ops import deform_conv2d

        return deform_conv2d(x, offset, kernel, None, self.stride, self.size // 2, mask=mask)

    def ordinary(self, x: Array, kernel: Array, **_: Array) -> Array:
        return lax.conv_general_dilated(
            x,
            kernel,
            (self.stride,) * 2,
            [(self.size // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
        )


CASES = {
    "rcnn-c3": Case((8, 100, 168, 128), 128),
    "rcnn-c4": Case((8, 50, 84, 256), 256),
    "rcnn-c5": Case((8, 25, 42, 512), 512),
    "rcnn-c4-down": Case((8, 100, 168, 256), 256, stride=2),
    "resnext-c4": Case((8, 50, 84, 512), 512, groups=32),
    "centernet": Case((16, 128, 128, 64), 64),
    "edvr": Case((32, 64, 64, 64), 64, offset_groups=8),
    "basicvsr": Case((1, 180, 320, 128), 64, offset_groups=16),
    "birefnet-k7": Case((2, 128, 128, 64), 256, size=7),
}
