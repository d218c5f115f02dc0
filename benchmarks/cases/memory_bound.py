"""Cases and peers for the ops that do little but move memory: alone, and between other ops."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import jaxdeform as jd
from benchmarks.cases.inputs import normal
from benchmarks.harness.contenders import Contender, Jax, Problem
from benchmarks.harness.measure import OpCase


@dataclasses.dataclass
class Case(OpCase):
    x: tuple[int, ...]
    op: Callable[..., Array]
    ways: list[Callable[[Array], Array]]  # to write it in `jax.numpy`
    backward_moves: int = 1

    def named(self) -> dict[str, Callable[[Array], Array]]:
        return {
            f"jax.numpy, {getattr(way, 'func', way).__name__.replace('_', ' ')}": way
            for way in self.ways
        }

    def problem(self, dtype: str) -> Problem:
        peers: dict[str, Contender] = {name: Jax("peer", way) for name, way in self.named().items()}
        return Problem(
            lambda: {"x": normal(0, self.x, dtype)},
            self.op,
            peers,
            backward_moves=self.backward_moves,
        )


@dataclasses.dataclass
class Between(OpCase):
    """A case between two elementwise ops, which XLA can fuse with it and a kernel cannot."""

    case: Case

    def problem(self, dtype: str) -> Problem:
        def between(function: Callable[..., Array]) -> Callable[..., Array]:
            return lambda x, **options: jnp.square(function(jax.nn.relu(x), **options))

        ways = self.case.named().items()
        peers: dict[str, Contender] = {name: Jax("peer", between(way)) for name, way in ways}
        return Problem(self.case.problem(dtype).inputs, between(self.case.op), peers)


def rsqrt(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.sum(wide * wide, -1, keepdims=True) + 1e-12)).astype(x.dtype)


def broadcast(x: Array) -> Array:
    n, h, w, c = x.shape
    return jnp.broadcast_to(x[:, :, None, :, None], (n, h, 2, w, 2, c)).reshape(n, 2 * h, 2 * w, c)


def stacked_slices(x: Array, block: tuple[int, int], padding: int) -> Array:
    """Windows at stride one."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    height, width = x.shape[1] - block[0] + 1, x.shape[2] - block[1] + 1
    taps = [x[:, i : i + height, j : j + width] for i, j in itertools.product(*map(range, block))]
    return jnp.stack(taps, -1).reshape(len(x), height, width, -1)


def patches(x: Array, size: tuple[int, int]) -> Array:
    """Windows that tile the image, as a transposition."""
    n, h, w, c = x.shape
    x = x.reshape(n, h // size[0], size[0], w // size[1], size[1], c)
    return x.transpose(0, 1, 3, 5, 2, 4).reshape(n, h // size[0], w // size[1], -1)


def transpose(x: Array) -> Array:
    """Windows that are whole columns."""
    n, h, w, _ = x.shape
    return x.reshape(n, h, -1).swapaxes(1, 2).reshape(n, 1, w, -1)


def stacked_rows(x: Array) -> Array:
    """The same transposition, as a concatenation in both passes."""
    return jnp.stack(jnp.unstack(x, axis=1), -1).reshape(len(x), 1, x.shape[2], -1)


NORMALIZE = {
    "ssd-conv4": Case((128, 38, 38, 512), jd.normalize, [rsqrt], backward_moves=2),
    "descriptors": Case((16, 240, 320, 128), jd.normalize, [rsqrt], backward_moves=2),
}
UPSAMPLE = {
    "fpn": Case((16, 100, 168, 256), functools.partial(jd.upsample_nearest, factor=2), [broadcast]),
    "yolo": Case((64, 40, 40, 256), functools.partial(jd.upsample_nearest, factor=2), [broadcast]),
}
BLOCKS = {
    "unfold-3": Case(
        (32, 56, 56, 64),
        functools.partial(jd.block_expand, block=(3, 3), padding=1),
        [functools.partial(stacked_slices, block=(3, 3), padding=1)],
    ),
    "vit-16": Case(
        (256, 224, 224, 3),
        functools.partial(jd.block_expand, block=(16, 16), strides=16),
        [functools.partial(patches, size=(16, 16))],
    ),
    "ocr": Case(
        (256, 8, 128, 256),
        functools.partial(jd.block_expand, block=(8, 1)),
        [transpose, stacked_rows, functools.partial(stacked_slices, block=(8, 1), padding=0)],
    ),
}
BETWEEN = {name: Between(case) for name, case in (NORMALIZE | UPSAMPLE | BLOCKS).items()}
