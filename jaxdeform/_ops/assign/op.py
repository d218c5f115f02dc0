"""`assign`'s one pass."""

import dataclasses
import functools
from collections.abc import Sequence

from jax import Array

from jaxdeform._ops.assign import kernels, reference
from jaxdeform._ops.assign.kernels import Paths
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Op, Spec


@dataclasses.dataclass(frozen=True)
class Assign(Op):
    name = "assign"
    dtypes = "float32", "bool"
    differentiable = False
    gathers = True
    recomputes = False

    def why_no_kernels(self, first: Spec) -> str | None:
        if max(sides := first.shape[-2:]) <= kernels.LONGEST_SIDE:
            return None
        return f"assign's take up to {kernels.LONGEST_SIDE:,} rows and columns, not {sides}"

    def reference(self, *operands: Array) -> list[Array]:
        return reference.assign(reference.match, *operands)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Paths:
        return Paths(max(operands[0].shape[1:]))

    def forward(self, config: Paths, *operands: Array) -> list[Array]:
        return reference.assign(functools.partial(kernels.match, config), *operands)
