"""Depthwise convolution's cases, which are layers of published models, and its peers."""

import dataclasses
import functools
import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import jaxdeform as jd
from benchmarks.contenders import Jax, Problem, Torch, installed, normal


@dataclasses.dataclass
class Case:
    x: tuple[int, ...]
    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def pad(self) -> int:
        return self.size // 2 * self.dilation

    def problem(self, dtype: str) -> Problem:
        kernel = (*[self.size] * self.rank, 1, self.x[-1])
        arrays = {
            "x": normal(0, self.x, dtype),
            "kernel": normal(1, kernel, dtype, self.size ** (-self.rank / 2)),
        }
        options: Any = {
            "strides": self.stride,
            "padding": self.pad,
            "kernel_dilation": self.dilation,
        }
        others: dict[str, Jax | Torch] = {}
        # XLA takes minutes to autotune a dilated convolution. Slices are the usual way around it.
        if self.dilation == 1:
            others["XLA's convolution"] = Jax("peer", self.convolution)
        if self.dilation > 1 or self.rank == 1:
            others["shifted slices"] = Jax("peer", self.slices)
        if installed("torch"):
            spatial = range(self.rank)
            layouts = dict.fromkeys(["x", "y"], (0, self.rank + 1, *(a + 1 for a in spatial)))
            layouts["kernel"] = (self.rank + 1, self.rank, *spatial)
            others["torch"] = Torch("peer", self.torch, layouts, contiguous=False)
        return Problem(arrays, functools.partial(jd.depthwise_conv, **options), others, 2)

    def convolution(self, x: Array, kernel: Array) -> Array:
        axes = "HW"[-self.rank :]
        return lax.conv_general_dilated(
            x,
            kernel,
            [self.stride] * self.rank,
            [(self.pad, self.pad)] * self.rank,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            feature_group_count=x.shape[-1],
        )

    def slices(self, x: Array, kernel: Array) -> Array:
        padded = jnp.pad(x.astype(jnp.float32), [(0, 0), *[(self.pad,) * 2] * self.rank, (0, 0)])
        terms = []
        for tap in itertools.product(range(self.size), repeat=self.rank):
            starts = [t * self.dilation for t in tap]
            window = [
                slice(s, s + n, self.stride) for s, n in zip(starts, self.x[1:], strict=False)
            ]
            terms.append(padded[:, *window] * kernel[tap].astype(jnp.float32))
        return sum(terms[1:], terms[0]).astype(x.dtype)

    def torch(self, x: Any, kernel: Any) -> Any:
        from torch.nn import functional

        convolve = functional.conv1d if self.rank == 1 else functional.conv2d
        return convolve(x, kernel, None, self.stride, self.pad, self.dilation, self.x[-1])


CASES = {
    "mobilenet-3": Case((128, 56, 56, 144), 3),
    "mobilenet-3-down": Case((128, 112, 112, 96), 3, stride=2),
    "efficientnet-5": Case((128, 28, 28, 240), 5),
    "convnext-s1": Case((128, 56, 56, 96), 7),
    "convnext-s3": Case((128, 14, 14, 384), 7),
    "deeplab-dilated": Case((16, 65, 65, 2048), 3, dilation=12),
    "speech-1d": Case((128, 1024, 512), 31),
    "replknet-31": Case((32, 56, 56, 128), 31),
}
