"""A stack of linears that predicts offsets or a mask. It is a part of layers, and not public."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform._layers.base import Builder, Layer, zeros
from jaxdeform._runtime.op import widen


@dataclasses.dataclass(eq=False, repr=False)
class Predictor(Layer):
    """`fc1`, `fc2` and so on, with ReLUs between. The last starts at zero, and is never 16-bit."""

    widths: Sequence[int]  # of the input, and then of each linear's output
    dtype: Dtype | None
    param_dtype: Dtype
    precision: PrecisionLike
    kernel_init: Initializer
    bias_init: Initializer

    def _names(self) -> list[str]:
        return [f"fc{number}" for number in range(1, len(self.widths))]

    def _setup(self, add: Builder) -> None:
        *hidden, last = self._names()
        for name, sizes in zip(hidden, itertools.pairwise(self.widths[:-1]), strict=True):
            add.dense(name, *sizes, kernel_init=self.kernel_init, bias_init=self.bias_init)
        add.dense(last, self.widths[-2], self.widths[-1], kernel_init=zeros, dtype=None)

    def _forward(self, parts: Any, x: Array) -> Array:
        *hidden, last = (getattr(parts, name) for name in self._names())
        for linear in hidden:
            x = jax.nn.relu(linear(x))
        return last(widen(x))
