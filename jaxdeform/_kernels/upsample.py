"""Nearest upsampling and its gradient. A lane takes a source pixel, and the box that reads it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.teams import repeat, vector_width
from jaxdeform._shapes.indexing import Index, Shape, cdiv, every, ravel, unravel

_UNROLL = 4


def upsample(x: Array, size: Shape) -> Array:
    boxes = _Boxes(x, x.shape[1:-1], size)

    def copy_to_boxes(lane: Array, x: Ref, edges: Any, out: Ref) -> None:
        values = lanes.take(x, lane, boxes.width, where=lane < boxes.lanes)
        place = boxes.places(lane, edges)
        repeat(boxes.most, lambda i, _: lanes.put(out, values=values, **place(i)), None, _UNROLL)

    out = jax.ShapeDtypeStruct((len(x), *size, x.shape[-1]), x.dtype)
    return lanes.run(copy_to_boxes, (x, boxes.edges), out, lanes=boxes.lanes)


def upsample_gradient(cotangent: Array, image: Shape) -> Array:
    boxes = _Boxes(cotangent, image, cotangent.shape[1:-1])

    def sum_boxes(lane: Array, cotangent: Ref, edges: Any, out: Ref) -> None:
        place = boxes.places(lane, edges)

        def add(i: Index, values: Array) -> Array:
            return values + lanes.widen(lanes.take(cotangent, width=boxes.width, **place(i)))

        values = repeat(boxes.most, add, lanes.zeros(boxes.width), _UNROLL)
        lanes.put(out, lane, values, where=lane < boxes.lanes)

    out = jax.ShapeDtypeStruct((len(cotangent), *image, cotangent.shape[-1]), cotangent.dtype)
    return lanes.run(sum_boxes, (cotangent, boxes.edges), out, lanes=boxes.lanes)


class _Boxes:
    def __init__(self, like: Array, image: Shape, size: Shape) -> None:
        self.width = vector_width(like.dtype, like.shape[-1])
        self._source, self._target = (
            (len(like), *axes, like.shape[-1] // self.width) for axes in (image, size)
        )
        self._largest = [cdiv(out, n) for n, out in zip(image, size, strict=True)]
        self.lanes, self.most = math.prod(self._source), math.prod(self._largest)
        # Where uneven boxes start, as tables: the products could overflow a kernel's int32.
        self.edges = [
            jnp.asarray(-(-np.arange(n + 1) * out // n), jnp.int32) if out % n else None
            for n, out in zip(image, size, strict=True)
        ]

    def places(self, lane: Array, edges: Any) -> Callable[[Index], dict[str, Any]]:
        """The `at` and `where` of the `i`-th pixel in a lane's box."""
        image, *pixel, vector = unravel(lane, self._source)
        spans = [
            (p * n, None) if e is None else (lanes.take(e, p), lanes.take(e, p + 1))
            for p, n, e in zip(pixel, self._largest, edges, strict=True)
        ]

        def place(i: Index) -> dict[str, Any]:
            steps = unravel(jnp.int32(i), self._largest)
            target = [start + step for (start, _), step in zip(spans, steps, strict=True)]
            inside = [end is None or t < end for t, (_, end) in zip(target, spans, strict=True)]
            at = ravel((image, *target, vector), self._target)
            return {"at": at, "where": every([lane < self.lanes, *inside])}

        return place
