"""Cases and peers for `splat`, `resize` and `ndimage.map_coordinates`."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxdeform as jd
from benchmarks.cases.inputs import moved, normal, pixels
from benchmarks.cases.sampling import Flow
from benchmarks.harness import torch_runtime
from benchmarks.harness.contenders import Arrays, Contender, Cupy, Jax, Problem, Torch, installed
from benchmarks.harness.measure import OpCase


class Splat(Flow):
    def problem(self, dtype: str) -> Problem:
        peers: dict[str, Contender] = {"jax.numpy": Jax("peer", jax.vmap(self.scatter))}
        return Problem(functools.partial(self.inputs, dtype), jd.splat, peers)

    def scatter(self, x: Array, flow: Array) -> Array:
        """For one image. It sums in float32."""
        y, axes = jnp.zeros(x.shape), jnp.unstack(flow + pixels(x.shape[:-1]), axis=-1)
        for (column, across), (row, down) in itertools.product(*map(_neighbours, axes)):
            share = (across * down)[..., None]
            y = y.at[row, column].add(share * x, mode="drop", wrap_negative_indices=False)
        return y.astype(x.dtype)


def _neighbours(position: Array) -> list[tuple[Array, Array]]:
    low = jnp.floor(position)
    return [(low.astype(int), 1 - (position - low)), (low.astype(int) + 1, position - low)]


@dataclasses.dataclass
class Resize(OpCase):
    x: tuple[int, int, int, int]
    size: tuple[int, int]

    def problem(self, dtype: str) -> Problem:
        peers: dict[str, Contender] = {"jax.image": Jax("peer", self.jax_image)}
        if installed("torch"):
            peers["torch"] = self.in_layout(torch_runtime.channels_first, dtype)
            peers["torch, channels last"] = self.in_layout(torch_runtime.channels_last, dtype)
        op = functools.partial(jd.resize, size=self.size)
        return Problem(lambda: {"x": normal(0, self.x, dtype)}, op, peers, backward_moves=1)

    def jax_image(self, x: Array) -> Array:
        return jax.image.resize(x, (len(x), *self.size, x.shape[-1]), "linear", antialias=False)

    def in_layout(self, layout: Any, dtype: str) -> Torch:
        """It sums the gradient in the image's dtype."""
        return Torch(self.torch, lambda x: [layout(x)], check_in_float32=dtype != "float32")

    def torch(self, x: Any) -> Any:
        from torch.nn import functional

        return functional.interpolate(x, self.size, mode="bilinear")


@dataclasses.dataclass
class Spline(OpCase):
    shape: tuple[int, ...]
    order: int
    prefilter: bool = False

    def problem(self, dtype: str) -> Problem:
        peers: dict[str, Contender] = {}
        if self.order == 1:
            peers["jax.scipy"] = Jax("peer", self.jax_scipy)
        elif not self.prefilter:
            peers["jax.numpy"] = Jax("peer", self.cubic)
        options: Any = {"order": self.order, "mode": "mirror", "prefilter": self.prefilter}
        if installed("cupy"):
            from cupyx.scipy import ndimage

            peers["CuPy"] = Cupy(functools.partial(ndimage.map_coordinates, **options))
        op = functools.partial(jd.ndimage.map_coordinates, **options)
        return Problem(functools.partial(self.inputs, dtype), op, peers)

    def inputs(self, dtype: str) -> Arrays:
        positions = moved("usual", pixels(self.shape)[..., ::-1], self.shape)
        return {
            "input": normal(0, self.shape, dtype),
            "coordinates": jnp.moveaxis(positions, -1, 0),
        }

    def jax_scipy(self, input: Array, coordinates: Array) -> Array:
        wide, axes = input.astype(jnp.float32), list(coordinates)
        return jax.scipy.ndimage.map_coordinates(wide, axes, 1, "mirror").astype(input.dtype)

    def cubic(self, input: Array, coordinates: Array) -> Array:
        wide, terms = input.astype(jnp.float32), []
        for corner in itertools.product(*map(_cubic_taps, coordinates, self.shape)):
            indices, weights = zip(*corner, strict=True)
            terms.append(math.prod(weights, start=wide.at[indices].get(mode="promise_in_bounds")))
        return sum(terms[1:], terms[0]).astype(input.dtype)


def _cubic_taps(position: Array, size: int) -> list[tuple[Array, Array]]:
    """A B-spline's four pixels along a mirrored axis, and their weights."""
    (low, u), (_, t) = _neighbours(position)
    weights = u**3 / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - u * u * (1 - u / 2), t**3 / 6
    turns = ((low + step) % (2 * size - 2) for step in range(-1, 3))
    return [(jnp.minimum(i, 2 * size - 2 - i), w) for i, w in zip(turns, weights, strict=True)]


SPLAT = {"full-hd": Splat((4, 1080, 1920, 4)), "features": Splat((8, 256, 448, 64))}
RESIZE = {
    "decoder": Resize((8, 128, 128, 256), (256, 256)),
    "logits": Resize((8, 128, 256, 19), (512, 1024)),
    "masks": Resize((1, 256, 256, 100), (1024, 1024)),
}
SPLINES = {
    f"{name}-{kind}": Spline(shape, order, prefilter=kind == "filtered")
    for kind, order in {"linear": 1, "cubic": 3, "filtered": 3}.items()
    for name, shape in {"plane": (2048, 2048), "scan": (160, 192, 224)}.items()
}
