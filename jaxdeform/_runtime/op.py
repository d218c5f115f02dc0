"""What an op provides."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

Implementation = Literal["pallas", "xla"] | None


@dataclasses.dataclass(frozen=True)
class Op(abc.ABC):
    """An op's options, its definition and its kernels.

    Operands hold a batch of examples, except those whose positions are in `weights`.
    """

    name: ClassVar[str]
    weights: ClassVar[tuple[int, ...]] = ()
    # Whether `xla` is run again in the backward pass, so that only its inputs are saved. That
    # stops XLA from fusing it with its neighbours, so an op with little to save says no.
    recomputes: ClassVar[bool] = True

    @abc.abstractmethod
    def xla(self, *operands: Any) -> Sequence[Array]:
        """The outputs for one example, in `jax.numpy`. This is the specification."""

    @abc.abstractmethod
    def forward(self, *operands: Any) -> Sequence[Array]:
        """The outputs, by the kernels, for operands with one batch axis. `launch` reshapes them."""

    @abc.abstractmethod
    def backward(
        self, wanted: Sequence[bool], operands: Sequence[Array], cotangents: Sequence[Array]
    ) -> Sequence[Array | None]:
        """A gradient for each operand that is `wanted`, by the kernels. Weights' are float32."""

    def batched_xla(self, batch_axes: int, *operands: Array) -> list[Array]:
        """`xla` over leading axes."""
        function = self.xla
        in_axes = tuple(None if i in self.weights else 0 for i in range(len(operands)))
        for _ in range(batch_axes):
            function = jax.vmap(function, in_axes)
        return list((jax.checkpoint(function) if self.recomputes else function)(*operands))


def widen(array: Array) -> Array:
    """A float array in float32 at least, so that it, and its gradient, are summed in that."""
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if narrow else array


def add_bias(y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    return (widen(y) + lax.broadcast_to_rank(widen(bias), y.ndim)).astype(y.dtype)
