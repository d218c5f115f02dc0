"""Cases and peers for `deform_aggregate`, `deform_attention` and `grid_sample`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
class Aggregate:
    x: tuple[int, int, int, int]
    groups: int
    # DCNv4's CUDA kernels, which take minutes to build: their float16 times from a separate run.
    dcnv4: tuple[float, float] | None = None
    spread: offsets.Spread = "usual"

    def problem(self, dtype: str) -> Problem:
        arrays = {
            "x": normal(0, self.x, dtype),
            "offset": jnp.asarray(offsets.for_window(self.spread, self.x, self.groups), dtype),
            "weights": normal(2, (*self.x[:3], self.groups * 9), dtype),
        }
        others: dict[str, Jax | Torch] = {"jax.numpy": Jax("peer", self.jax_numpy)}
        problem = Problem(arrays, jd.deform_aggregate, others)
        if self.dcnv4 and dtype != "float32":
            problem.quoted["DCNv4's CUDA, separate run"] = self.dcnv4
        return problem

    def jax_numpy(self, x: Array, offset: Array, weights: Array) -> Array:
        samples = plain.window_samples(x, offset, weights, size=3, stride=1)
        return samples.sum(4).astype(x.dtype).reshape(x.shape)


@dataclasses.dataclass
class Attention:
    images: int
    levels: tuple[tuple[int, int], ...]
    queries: int | None = None  # an encoder has one on each pixel
    heads: int = 8
    depth: int = 32
    points: int = 4
    spread: offsets.Spread = "usual"

    @property
    def starts(self) -> list[int]:
        return np.cumsum([0, *map(math.prod, self.levels)]).tolist()

    def problem(self, dtype: str) -> Problem:
        random = np.random.default_rng(1)
        if self.queries:
            centres = random.random((self.images, self.queries, 2))
        else:
            centres = np.concatenate([pixel_centres(s).reshape(1, -1, 2) for s in self.levels], 1)
        shape = (self.images, centres.shape[1], self.heads, len(self.levels), self.points)
        sizes = np.array(self.levels)[:, None, ::-1]
        start = np.broadcast_to(centres[:, :, None, None, None] * sizes - 0.5, (*shape, 2))
        locations = (start + offsets.shifts(self.spread, start, sizes) + 0.5) / sizes
        # deformops takes locations in the values' dtype. Rounding to it gives all the same ones.
        locations = locations.astype(jnp.dtype(dtype))
        arrays = {
            "value": normal(0, (self.images, self.starts[-1], self.heads, self.depth), dtype),
            "locations": jax.device_put(locations.astype(np.float32)),
            "weights": normal(2, shape, dtype, 0.25),
        }
        others: dict[str, Jax | Torch] = {"jax.numpy": Jax("peer", self.jax_numpy)}
        if installed("deformops"):
            # Its gradient to the values is summed in their dtype.
            others["deformops"] = Torch("peer", self.deformops(), {}, dtype=dtype, tolerance=0.2)
        op = functools.partial(jd.deform_attention, level_shapes=self.levels)
        return Problem(arrays, op, others)

    def jax_numpy(self, value: Array, locations: Array, weights: Array) -> Array:
        terms = []
        for i, level in enumerate(self.levels):
            x = value[:, self.starts[i] : self.starts[i + 1]].reshape(
                len(value), *level, self.heads, -1
            )
            positions = locations[:, :, :, i, :, ::-1] * jnp.array(level, jnp.float32) - 0.5
            terms.append(plain.bilinear(x, (0, 0), positions, weights[:, :, :, i]).sum(3))
        return sum(terms[1:], terms[0]).astype(value.dtype).reshape(*weights.shape[:2], -1)

    def deformops(self) -> Any:
        import torch
        from deformops.registry import msda

        shapes, starts = (torch.tensor(a, device="cuda") for a in (self.levels, self.starts[:-1]))

        def attend(value: Any, locations: Any, weights: Any) -> Any:
            return msda(value, shapes, starts, locations, weights.flatten(3)).flatten(2)

        return attend


@dataclasses.dataclass
class Warp:
    x: tuple[int, int, int, int]
    spread: offsets.Spread = "usual"

    def problem(self, dtype: str) -> Problem:
        size = self.x[1:3]
        start = np.broadcast_to(pixel_centres(size) * size[::-1] - 0.5, (*self.x[:3], 2))
        grid = (2 * (start + offsets.shifts(self.spread, start, size[::-1])) + 1) / size[::-1] - 1
        arrays = {"x": normal(0, self.x, dtype), "grid": jax.device_put(grid.astype(np.float32))}
        # Positions that are rounded differently may fall on either side of a pixel.
        others: dict[str, Jax | Torch] = {"jax.numpy": Jax("peer", self.jax_numpy, tolerance=0.02)}
        if installed("torch"):
            layouts = dict.fromkeys(["x", "y"], (0, 3, 1, 2))
            peer = functools.partial(with_torch_positions, self.torch, layouts, dtype)
            others |= {"torch": peer(), "torch, channels last": peer(contiguous=False)}
        return Problem(arrays, jd.grid_sample, others | with_atomics(jd.grid_sample, self.x[-1]))

    def jax_numpy(self, x: Array, grid: Array) -> Array:
        size = jnp.array(x.shape[1:3], jnp.float32)
        positions = grid[..., None, None, ::-1] * (size / 2) + (size - 1) / 2
        return (
            plain.bilinear(x[..., None, :], (0, 0), positions, 1).astype(x.dtype).reshape(x.shape)
        )

    def torch(self, x: Any, grid: Any) -> Any:
        from torch.nn import functional

        return functional.grid_sample(x, grid, align_corners=False)


def pixel_centres(size: tuple[int, ...]) -> np.ndarray:
    """`(H, W, 2)`, as (x, y) from 0 to 1."""
    return ((np.moveaxis(np.indices(size), 0, -1) + 0.5) / size)[..., ::-1]


PYRAMID = ((100, 167), (50, 84), (25, 42), (13, 21))

AGGREGATE = {
    "dcnv4-s1": Aggregate((64, 56, 56, 128), 4, (225, 2755)),
    "dcnv4-s3": Aggregate((64, 14, 14, 512), 16, (59, 764)),
    "internimage-s1": Aggregate((2, 200, 320, 64), 4, (91, 925)),
}
ATTENTION = {
    "detr-encoder": Attention(2, PYRAMID),
    "dino-decoder": Attention(4, PYRAMID, 900),
    "rtdetr-decoder": Attention(16, ((80, 80), (40, 40), (20, 20)), 300),
}
WARPS = {"flow-warp": Warp((8, 180, 320, 64)), "image-warp": Warp((32, 512, 512, 3))}
