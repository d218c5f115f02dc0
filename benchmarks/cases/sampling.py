"""Cases and peers for `deform_aggregate`, `deform_attention` and `grid_sample`."""

import dataclasses
import functools
import itertools
import math
import os
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxdeform as jd
from benchmarks.cases import plain
from benchmarks.cases.inputs import (
    Spread,
    along_last,
    moved,
    normal,
    pixel_centres,
    pixels,
    uniform,
    window_offsets,
)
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

Levels = tuple[tuple[int, int], ...]


def _deformops(function: Any, arrange: Any, dtype: str) -> dict[str, Contender]:
    """It sums the image's gradient in the image's dtype."""
    peer = Torch(function, arrange, channels_first=False, check_in_float32=dtype != "float32")
    return {"deformops": peer} if installed("deformops") else {}


@dataclasses.dataclass
class Aggregate(OpCase):
    x: tuple[int, int, int, int]
    groups: int
    spread: Spread = "usual"

    def problem(self, dtype: str) -> Problem:
        others = _deformops(self.deformops, self.for_deformops, dtype)
        others["jax.numpy"] = Jax("peer", self.jax_numpy)
        return Problem(functools.partial(self.inputs, dtype), jd.deform_aggregate, others)

    def inputs(self, dtype: str) -> Arrays:
        return {
            "x": normal(0, self.x, dtype),
            "offset": window_offsets(self.spread, self.x, self.groups).astype(dtype),
            "weights": normal(2, (*self.x[:3], self.groups * 9), dtype),
        }

    def jax_numpy(self, x: Array, offset: Array, weights: Array) -> Array:
        samples = plain.window_samples(x, offset, weights, size=3, stride=1)
        return samples.sum(4).astype(x.dtype).reshape(x.shape)

    def for_deformops(self, x: Any, offset: Any, weights: Any) -> list[Any]:
        """It takes (dx, dy, weight) for each tap, and goes through the taps column by column."""
        import torch

        taps = *self.x[:3], self.groups, 3, 3
        packed = torch.cat([offset.reshape(*taps, 2).flip(-1), weights.reshape(*taps, 1)], -1)
        return [x, packed.transpose(4, 5).flatten(3)]

    def deformops(self, x: Any, packed: Any) -> Any:
        from deformops.registry import attn

        return attn(x, packed, groups=self.groups, group_dims=self.x[-1] // self.groups)


@dataclasses.dataclass
class Attention(OpCase):
    images: int
    levels: Levels
    queries: int | None = None  # an encoder has one on each pixel
    heads: int = 8
    depth: int = 32
    points: int = 4
    spread: Spread = "usual"

    def problem(self, dtype: str) -> Problem:
        others = _deformops(self.deformops, self.for_deformops, dtype)
        if others and jax.default_backend() == "gpu":
            cuda = functools.partial(self.deformops, cuda=True)
            others["deformops, CUDA"] = _deformops(cuda, self.for_deformops, dtype)["deformops"]
        jax_numpy = functools.partial(plain.deform_attention, levels=self.levels)
        others["jax.numpy"] = Jax("peer", jax_numpy)
        op = functools.partial(jd.deform_attention, level_shapes=self.levels)
        return Problem(functools.partial(self.inputs, dtype), op, others)

    def inputs(self, dtype: str) -> Arrays:
        everywhere = pixel_centres(self.levels)[None]
        centres = uniform(3, (self.images, self.queries, 2)) if self.queries else everywhere
        shape = (self.images, centres.shape[1], self.heads, len(self.levels), self.points)
        centres = jnp.broadcast_to(centres[:, :, None, None, None], (*shape, 2))
        sizes = along_last([[level[::-1]] for level in self.levels], centres)
        locations = (moved(self.spread, centres * sizes - 0.5, sizes) + 0.5) / sizes
        # deformops is timed on locations in the values' dtype. Rounding gives all the same ones.
        bits = jnp.finfo(dtype)
        return {
            "value": normal(0, (self.images, everywhere.shape[1], self.heads, self.depth), dtype),
            "locations": lax.reduce_precision(locations, bits.nexp, bits.nmant),
            "weights": normal(2, shape, dtype, 0.25),
        }

    def for_deformops(self, value: Any, locations: Any, weights: Any) -> list[Any]:
        return [value, locations, weights.flatten(3)]

    def deformops(self, value: Any, locations: Any, weights: Any, cuda: bool = False) -> Any:
        """By default it takes its Triton kernels. It builds the CUDA ones once, in its cache."""
        from deformops.registry import Backend, msda

        os.environ.setdefault("DEFORMOPS_COMPILE", "1")
        backend = Backend.CUDA if cuda else None
        return msda(value, *level_tensors(self.levels), locations, weights, backend=backend)


@functools.cache
def level_tensors(levels: Levels) -> list[Any]:
    """The levels' shapes and where each starts, as deformops takes them."""
    import torch

    starts = [0, *itertools.accumulate(map(math.prod, levels[:-1]))]
    return [torch.tensor(values, device=torch_runtime.device()) for values in (levels, starts)]


@dataclasses.dataclass
class Warp(OpCase):
    x: tuple[int, ...]
    spread: Spread = "usual"
    mode: Literal["bilinear", "bicubic"] = "bilinear"

    def problem(self, dtype: str) -> Problem:
        others: dict[str, Contender] = {}
        if self.mode == "bilinear":
            others["jax.numpy"] = Jax("peer", self.jax_numpy)
            others["jax.scipy"] = Jax("peer", self.jax_scipy)
        if installed("torch"):
            others["torch"] = self.in_layout(torch_runtime.channels_first, dtype)
            others["torch, channels last"] = self.in_layout(torch_runtime.channels_last, dtype)
        inputs = functools.partial(self.inputs, dtype)
        return Problem(inputs, functools.partial(jd.grid_sample, mode=self.mode), others)

    def inputs(self, dtype: str) -> Arrays:
        image = self.x[1:-1]
        start = jnp.broadcast_to(pixels(image), (*self.x[:-1], len(image)))
        size = along_last(image[::-1], start)
        grid = (2 * moved(self.spread, start, size) + 1) / size - 1
        return {"x": normal(0, self.x, dtype), "grid": grid}

    def jax_numpy(self, x: Array, grid: Array) -> Array:
        grid = grid[..., None, None, ::-1]
        size = along_last(x.shape[1:-1], grid)
        positions = grid * (size / 2) + (size - 1) / 2
        samples = plain.interpolate(x[..., None, :], (0,) * grid.shape[-1], positions, 1)
        return samples.astype(x.dtype).reshape(x.shape)

    def jax_scipy(self, x: Array, grid: Array) -> Array:
        size = along_last(x.shape[-2:0:-1], grid)
        return _map_coordinates(x, grid * (size / 2) + (size - 1) / 2)

    def in_layout(self, layout: Any, dtype: str) -> Torch:
        return with_torch_positions(self.torch, lambda x, grid: [layout(x), grid], dtype)

    def torch(self, x: Any, grid: Any) -> Any:
        from torch.nn import functional

        return functional.grid_sample(x, grid, self.mode, align_corners=False)


@dataclasses.dataclass
class Flow(OpCase):
    """`Warp`'s samples, given as a flow."""

    x: tuple[int, ...]

    def problem(self, dtype: str) -> Problem:
        others: dict[str, Contender] = {"jax.numpy": Jax("peer", self.jax_numpy)}
        others["jax.scipy"] = Jax("peer", self.jax_scipy)
        return Problem(functools.partial(self.inputs, dtype), jd.warp, others)

    def inputs(self, dtype: str) -> Arrays:
        image = self.x[1:-1]
        start = jnp.broadcast_to(pixels(image), (*self.x[:-1], len(image)))
        return {"x": normal(0, self.x, dtype), "flow": moved("usual", start, image[::-1]) - start}

    def jax_numpy(self, x: Array, flow: Array) -> Array:
        positions = (flow + pixels(x.shape[1:-1])[None])[..., None, None, ::-1]
        samples = plain.interpolate(x[..., None, :], (0,) * flow.shape[-1], positions, 1)
        return samples.astype(x.dtype).reshape(x.shape)

    def jax_scipy(self, x: Array, flow: Array) -> Array:
        return _map_coordinates(x, flow + pixels(x.shape[1:-1])[None])


def _map_coordinates(x: Array, positions: Array) -> Array:
    """For each image and channel, at (x, y) in pixels. Its gradient is summed in float32."""
    one = functools.partial(jax.scipy.ndimage.map_coordinates, order=1)
    every = jax.vmap(jax.vmap(one, (-1, None), -1))
    return every(x.astype(jnp.float32), jnp.unstack(positions, axis=-1)[::-1]).astype(x.dtype)


PYRAMID = ((100, 167), (50, 84), (25, 42), (13, 21))

AGGREGATE = {
    "dcnv4-s1": Aggregate((64, 56, 56, 128), 4),
    "dcnv4-s3": Aggregate((64, 14, 14, 512), 16),
    "internimage-s1": Aggregate((2, 200, 320, 64), 4),
}
ATTENTION = {
    "detr-encoder": Attention(2, PYRAMID),
    "dino-decoder": Attention(4, PYRAMID, 900),
    "rtdetr-decoder": Attention(16, ((80, 80), (40, 40), (20, 20)), 300),
}
FEATURE_WARPS = {"flow-warp": Warp((8, 180, 320, 64))}
FEW_CHANNELS = {"rgb": Warp((16, 512, 512, 3)), "volume": Warp((1, 160, 192, 224, 1))}
BICUBIC = {"rgb-bicubic": Warp((16, 512, 512, 3), mode="bicubic")}
WARPS = {**FEATURE_WARPS, **FEW_CHANNELS, **BICUBIC, "image-warp": Warp((32, 512, 512, 3))}
FLOWS = {"rgb-flow": Flow((16, 512, 512, 3))}
ONE_CHANNEL = {"plane-flow": Flow((1, 700, 900, 1)), "scan-flow": Flow((1, 80, 90, 100, 1))}
