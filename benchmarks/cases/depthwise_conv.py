"""Depthwise convolution's cases, which are layers of published models, and its peers."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxdeform as jd
from benchmarks.cases.inputs import along_last, normal
from benchmarks.harness.contenders import Arrays, Contender, Jax, Problem, Torch, installed
from benchmarks.harness.measure import OpCase
from benchmarks.harness.records import OUR_XLA
from benchmarks.harness.torch_runtime import channels_first, channels_last

# XLA's autotuner runs every cuDNN engine to its end, which takes minutes on larger windows, and on
# dilated and 1-D ones. torch's tries the likeliest few, so it stands in for it there.
_LARGEST_AUTOTUNED = 13
# By the bytes of a number. Past these windows, cuDNN takes several times as long over each product.
_LARGEST_FAST_IN_CUDNN = {2: 7, 4: 5}


@dataclasses.dataclass
class Case(OpCase):
    x: tuple[int, ...]
    size: int
    stride: int = 1
    dilation: int = 1
    causal_silu: bool = False  # Mamba's

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def padding(self) -> tuple[int, int]:
        reach = (self.size - 1) * self.dilation
        return (reach, 0) if self.causal_silu else (reach // 2, reach // 2)

    def problem(self, dtype: str) -> Problem:
        # Our definition is XLA's convolution in exact float32, so the one below is never slower.
        definition = functools.partial(self.op, implementation="xla")
        others: dict[str, Contender] = {OUR_XLA: Jax("peer", definition, "never")}
        ordinary = self.dilation == 1 and self.rank == 2
        if ordinary:
            tuned = self.size <= _LARGEST_AUTOTUNED
            others["XLA's convolution"] = Jax("peer", self.xla, "alone" if tuned else "never")
        if not ordinary:
            others["shifted slices"] = Jax("peer", functools.partial(self.slices, "float32"))
        elif self.size > _LARGEST_FAST_IN_CUDNN[jnp.dtype(dtype).itemsize]:
            others["shifted slices"] = Jax("peer", self.slices_by_row)
        if self.causal_silu and dtype != "float32":
            others["shifted slices, 16-bit"] = Jax("peer", functools.partial(self.slices, dtype))
        if installed("torch"):
            others["torch"] = Torch(self.torch, functools.partial(_for_torch, channels_first))
            arrange = functools.partial(_for_torch, channels_last)
            others["torch, channels last"] = Torch(self.torch, arrange)
        if self.causal_silu and _has_fla():
            others["fla-core"] = Torch(_fla, _for_fla, channels_first=False)
        return Problem(functools.partial(self.inputs, dtype), self.op, others, backward_moves=2)

    def inputs(self, dtype: str) -> Arrays:
        kernel = (*[self.size] * self.rank, 1, self.x[-1])
        return {
            "x": normal(0, self.x, dtype),
            "kernel": normal(1, kernel, dtype, self.size ** (-self.rank / 2)),
        }

    def op(self, x: Array, kernel: Array, implementation: Any) -> Array:
        return jd.depthwise_conv(
            x,
            kernel,
            strides=self.stride,
            padding=[self.padding] * self.rank,
            kernel_dilation=self.dilation,
            implementation=implementation,
            activation="silu" if self.causal_silu else None,
        )

    def xla(self, x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x,
            kernel,
            [self.stride] * 2,
            [self.padding] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1],
        )

    def slices(self, sums: str, x: Array, kernel: Array) -> Array:
        padded = jnp.pad(x.astype(sums), [(0, 0), *[self.padding] * self.rank, (0, 0)])
        terms = []
        for tap in itertools.product(range(self.size), repeat=self.rank):
            starts = [t * self.dilation for t in tap]
            window = [
                slice(s, s + n, self.stride) for s, n in zip(starts, self.x[1:], strict=False)
            ]
            terms.append(padded[:, *window] * along_last(kernel[tap], x).astype(sums))
        y = sum(terms[1:], terms[0])
        return (jax.nn.silu(y) if self.causal_silu else y).astype(x.dtype)

    def slices_by_row(self, x: Array, kernel: Array) -> Array:
        """For a large 2-D window, with no stride or dilation. As one expression, a 13x13 window
        takes minutes to compile, and is slower than cuDNN."""
        padded = jnp.pad(x.astype(jnp.float32), [(0, 0), self.padding, self.padding, (0, 0)])
        _, height, width, _ = x.shape

        @jax.checkpoint
        def add_row(row: Array, y: Array) -> Array:
            rows, taps = lax.dynamic_slice_in_dim(padded, row, height, 1), kernel[row]
            terms = (rows[:, :, t : t + width] * along_last(tap, x) for t, tap in enumerate(taps))
            return sum(terms, y)

        return lax.fori_loop(0, self.size, add_row, jnp.zeros(x.shape)).astype(x.dtype)

    def torch(self, x: Any, kernel: Any) -> Any:
        from torch.nn import functional

        convolve = functional.conv1d if self.rank == 1 else functional.conv2d
        y = convolve(x, kernel, None, self.stride, self.padding[0], self.dilation, self.x[-1])
        return functional.silu(y[..., : self.x[1]]) if self.causal_silu else y


def _for_torch(layout: Any, x: Any, kernel: Any) -> list[Any]:
    return [layout(x), layout(kernel.movedim(-1, 0).contiguous())]


@dataclasses.dataclass
class Packed(OpCase):
    """Mamba's convolution, on rows that hold sequences of about `length` tokens."""

    x: tuple[int, int, int]
    size: int
    length: int

    @functools.cached_property
    def ids(self) -> np.ndarray:
        starts = np.random.default_rng(0).random(self.x[:2]) < 1 / self.length
        return starts.cumsum(1)

    def problem(self, dtype: str) -> Problem:
        def inputs() -> Arrays:
            # The harness takes floats. A row's few ids are exact in any.
            return {
                **Case(self.x, self.size).inputs(dtype),
                "segment_ids": jnp.asarray(self.ids, dtype),
            }

        others: dict[str, Contender] = {
            "jax.numpy": Jax("peer", functools.partial(self.jax_numpy, "float32"))
        }
        if dtype != "float32":
            others["jax.numpy, 16-bit"] = Jax("peer", functools.partial(self.jax_numpy, dtype))
        if _has_fla():
            others["fla-core"] = Torch(self.fla, lambda x, kernel, **_: _for_fla(x, kernel), False)
        return Problem(inputs, self.op, others, backward_moves=2)

    def op(self, x: Array, kernel: Array, segment_ids: Array, implementation: Any) -> Array:
        ids = segment_ids.astype(jnp.int32)
        return jd.depthwise_conv(
            x,
            kernel,
            padding="CAUSAL",
            activation="silu",
            segment_ids=ids,
            implementation=implementation,
        )

    def jax_numpy(self, sums: str, x: Array, kernel: Array, segment_ids: Array) -> Array:
        def earlier(array: Array, steps: int) -> Array:
            return jnp.pad(array, [(0, 0), (steps, 0), (0, 0)])[:, : self.x[1]]

        ids, wide = segment_ids[..., None], x.astype(sums)
        terms = [
            jnp.where(earlier(ids, lag) == ids, earlier(wide, lag), 0)
            * along_last(tap[0], x).astype(sums)
            for lag, tap in enumerate(kernel[::-1])
        ]
        return jax.nn.silu(sum(terms[1:], terms[0])).astype(x.dtype)

    @functools.cached_property
    def cu_seqlens(self) -> Any:
        import torch

        starts = np.flatnonzero(np.diff(self.ids, prepend=-1))
        return torch.tensor([*starts, self.ids.size], device="cuda")

    def fla(self, x: Any, kernel: Any) -> Any:
        """It takes the batch as one row."""
        return _fla(x.flatten(0, 1)[None], kernel, self.cu_seqlens).reshape(x.shape)


def _has_fla() -> bool:
    return installed("fla-core") and jax.default_backend() == "gpu"


def _for_fla(x: Any, kernel: Any) -> list[Any]:
    return [x, kernel[:, 0].T.contiguous()]


def _fla(x: Any, kernel: Any, cu_seqlens: Any = None) -> Any:
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(x, kernel, activation="silu", cu_seqlens=cu_seqlens)[0]


WINDOWS_TO_7 = {
    "mobilenet-3": Case((128, 56, 56, 144), 3),
    "mobilenet-3-down": Case((128, 112, 112, 96), 3, stride=2),
    "efficientnet-5": Case((128, 28, 28, 240), 5),
    "convnext-s1": Case((128, 56, 56, 96), 7),
    "convnext-s3": Case((128, 14, 14, 384), 7),
    "deeplab-dilated": Case((16, 65, 65, 2048), 3, dilation=12),
}
LARGE_WINDOWS = {
    "speech-1d": Case((128, 1024, 512), 31),
    "replknet-31": Case((32, 56, 56, 128), 31),
    "unireplknet-13": Case((128, 28, 28, 192), 13),
}
CAUSAL = {"causal-4-silu": Case((8, 4096, 4096), 4, causal_silu=True)}
PACKED = {"packed-4-silu": Packed((8, 4096, 4096), 4, length=700)}
