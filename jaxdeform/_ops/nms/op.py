"""`nms`'s one pass, and the size of its chunks."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxdeform._mosaic.ptx import WARP
from jaxdeform._ops.nms import kernels, reference
from jaxdeform._ops.nms.kernels import Bits
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Op, Spec
from jaxdeform._shapes.indexing import cdiv, even_size

_MOST_OVERLAPS = 2**26  # words of scratch, for which a large batch takes shorter chunks


@dataclasses.dataclass(frozen=True)
class Nms(Op):
    """Operands are the boxes, their scores, a threshold for each image, and any classes."""

    max_outputs: int

    name = "nms"
    dtypes = "float32", "int32", "uint32", "int16", "uint16", "int8", "uint8"
    differentiable = False
    gathers = True
    recomputes = False

    def reference(self, *operands: Array) -> Sequence[Array]:
        return reference.nms(self.max_outputs, *operands)

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Bits:
        images, count, _ = operands[0].shape
        words = cdiv(count, WARP)
        fitting = _MOST_OVERLAPS // (images * words * WARP)
        return Bits(even_size(words, max(1, min(fitting, WARP))))

    def forward(self, config: Bits, *operands: Array) -> list[Array]:
        return kernels.nms(config, self.max_outputs, *operands)
