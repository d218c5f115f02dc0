"""What an op provides, and how a caller says which implementation of it to run."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._runtime.device import Device
from jaxdeform._runtime.sharding import replicated
from jaxdeform._shapes import checks

Implementation = Literal["pallas", "xla"] | None
Spec = jax.ShapeDtypeStruct
FLOATS = "float32", "bfloat16", "float16"


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A private `implementation`, for the tests and the benchmark: "pallas", on a route of choice.

    Attributes:
      device: the card whose routes and instructions to take, in place of the one that runs it.
      route: the name of a route to take wherever it can run, even if another would be faster.
      config: the routes themselves, in place of what `select` would give.
      max_elements: a batch goes in chunks whose arrays have no more. Kernels count in int32, and
        their scratch may be a few times as long as their operands.
    """

    device: Device | None = None
    route: str | None = None
    config: Any = None
    max_elements: int = 2**29


@dataclasses.dataclass(frozen=True)
class AsIfLarge:
    """Another private `implementation`: "xla", in the form that it takes for a large call.

    Attributes:
      queries: in a chunk, or samples in a step of `roi_align`.
      on_cpu: whether a chunk is in a CPU's form, or an accelerator's.
    """

    queries: int = 2
    on_cpu: bool = True


def check_implementation(value: Any) -> None:
    if not isinstance(value, Kernels | AsIfLarge):
        checks.one_of("implementation", value, (None, "pallas", "xla"))


@dataclasses.dataclass(frozen=True)
class Op(abc.ABC):
    """An op's options, its definition and its kernels.

    Each operand holds a batch of examples, except the `parameters`, which all examples share.
    """

    name: ClassVar[str]
    parameters: ClassVar[tuple[int, ...]] = ()  # their positions among the operands
    dtypes: ClassVar[tuple[str, ...]] = FLOATS  # that its kernels take
    differentiable: ClassVar[bool] = True  # if not, it stops gradients, and needs no `backward`
    # Whether `on_xla` gathers or convolves, in ways whose result JAX cannot give a sharded type.
    gathers: ClassVar[bool] = False
    # Whether `reference` is run again in the backward pass, so that only its inputs are saved.
    # That stops XLA from fusing it with its neighbours, so an op with little to save says no.
    recomputes: ClassVar[bool] = True

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        """Sets of operands. It is linear in each set together, while the others stay fixed."""
        return ()

    def why_no_kernels(self, first: Spec) -> str | None:
        """If a call is past a limit of its kernels. The `first` operand may have any batch."""
        return None

    @abc.abstractmethod
    def reference(self, *operands: Any) -> Sequence[Array]:
        """The outputs for one example, in `jax.numpy`. This is the specification."""

    def blanks(self, *operands: Any) -> Sequence[Array]:
        """Arrays with the types of `reference`'s. An op that takes long to trace gives zeros."""
        return self.reference(*operands)

    @abc.abstractmethod
    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Any:
        """The `Config` for operands with one batch axis, whose gradients may be `wanted`."""

    @abc.abstractmethod
    def forward(self, config: Any, *operands: Any) -> Sequence[Array]:
        """The outputs, by the kernels, for operands with one batch axis. Any shape will do."""

    def backward(
        self,
        config: Any,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> Sequence[Array | None]:
        """A gradient for each `wanted` operand, by the kernels. A parameter's is float32."""
        raise NotImplementedError

    def batched_reference(self, batch_axes: int, *operands: Array) -> list[Array]:
        """`reference` over leading axes."""
        function = self.over_batch(self.reference, batch_axes)
        return list((jax.checkpoint(function) if self.recomputes else function)(*operands))

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        """What XLA runs: `batched_reference`, or a leaner or faster form of it."""
        return self.batched_reference(batch_axes, *operands)

    def values_on_cpu(self, batch_axes: int, *operands: Array) -> list[Array]:
        """`on_xla`, where it is known that a CPU will run it and that nothing differentiates it."""
        return self.on_xla(batch_axes, *operands)

    def over_batch(self, function: Callable[..., Any], batch_axes: int) -> Callable[..., Any]:
        """A function of one example's operands, over leading axes."""

        def batched(*operands: Array) -> Any:
            in_axes = tuple(None if i in self.parameters else 0 for i in range(len(operands)))
            mapped = function
            for _ in range(batch_axes):
                mapped = jax.vmap(mapped, in_axes)
            return mapped(*operands)

        return batched


def widen(array: Array) -> Array:
    """A float array in float32 at least, so that it, and its gradient, are summed in that."""
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if narrow else array


def add_bias(y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    bias = replicated(bias)
    return (widen(y) + lax.broadcast_to_rank(widen(bias), y.ndim)).astype(y.dtype)
