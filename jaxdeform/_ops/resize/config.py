"""The steps in which `resize` scales its axes, which are the same on every card."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxdeform._mosaic.memory import vector_width
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._ops.resize.kernels import Strips
from jaxdeform._ops.resize.reference import in_order
from jaxdeform._ops.resize.taps import Scaling
from jaxdeform._runtime.device import THREADS_TO_FILL
from jaxdeform._runtime.op import Spec
from jaxdeform._shapes.indexing import Shape, cdiv, even_size

# A thread adds its taps one by one. Past this many, XLA's reduction is faster and rounds less.
_MOST_TAPS = 64
# Two axes at once multiply their taps. That pays up to these loads for each number of the larger
# image, and while a thread's registers hold its column's taps.
_MOST_LOADS, _MOST_COLUMN_TAPS = 6, 8
_STRIP_ROWS = 32  # which share the work of finding a column
_WORDS_IN_FLIGHT = 32  # of a thread's loads. More would cost warps, by their registers.


class Step(NamedTuple):
    axes: tuple[int, ...]  # one, or two neighbours, counted from the first spatial axis
    strips: Strips | None  # None for XLA's reduction


@dataclasses.dataclass(frozen=True)
class Config:
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]


def select(x: Spec, scalings: Sequence[Scaling]) -> Config:
    y = Spec((len(x), *(each.outputs for each in scalings), x.shape[-1]), x.dtype)
    return Config(_steps(x, scalings), _steps(y, [each.T for each in scalings]))


def _steps(x: Spec, scalings: Sequence[Scaling]) -> tuple[Step, ...]:
    steps, shape, waiting = [], x.shape, in_order(scalings)
    taps = {axis: scalings[axis].taps().pixels.shape[1] for axis in waiting}

    def scaled(axes: Sequence[int]) -> Shape:
        return tuple(scalings[i].outputs if i in axes else n for i, n in enumerate(shape, -1))

    while waiting:
        axes = sorted(waiting[:2])
        loads = math.prod(taps[axis] for axis in axes)
        before, after = math.prod(shape), math.prod(scaled(axes))
        if not (
            axes[-1] == axes[0] + 1
            and taps[axes[-1]] <= _MOST_COLUMN_TAPS
            and loads <= _MOST_TAPS
            and loads * after <= _MOST_LOADS * max(before, after)
        ):
            axes = waiting[:1]
        shape, waiting = scaled(axes), waiting[len(axes) :]
        strips = _strips(Spec(shape, x.dtype), axes, [taps[axis] for axis in axes])
        steps.append(Step(tuple(axes), strips if taps[axes[0]] <= _MOST_TAPS else None))
    return tuple(steps)


def _strips(y: Spec, axes: Sequence[int], taps: Sequence[int]) -> Strips:
    width = vector_width(y.dtype, math.prod(y.shape[axes[-1] + 2 :]))
    height, row_vectors = y.shape[axes[0] + 1], math.prod(y.shape[axes[0] + 2 :]) // width
    # Where a row is shorter than a warp, the warp's stores are contiguous only with no strips.
    rows = min(_STRIP_ROWS, y.size // width // THREADS_TO_FILL) if row_vectors >= WARP else 1
    rows = even_size(height, max(rows, 1))
    loads = _WORDS_IN_FLIGHT // cdiv(width * y.dtype.itemsize, 4)
    taps_in_flight = loads // math.prod(taps[1:])
    return Strips(width, rows, max(taps_in_flight // taps[0], 1), taps_in_flight)
