"""Deformable convolution in `jax.numpy`: the samples, as columns, times the kernel as a matrix."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdeform._runtime.queries import Chunk, Queries, Scratch
from jaxdeform._sampling.layouts import Columns
from jaxdeform._sampling.op import arrange_window
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.reference import sample, scratch
from jaxdeform._sampling.samples import Points

_Preset = lax.DotAlgorithmPreset
# What the tensor cores do with each dtype, by its name among JAX's algorithms.
_ALGORITHMS = {
    "float32": _Preset.TF32_TF32_F32,
    "bfloat16": _Preset.BF16_BF16_F32,
    "float16": _Preset.F16_F16_F32,
}


@dataclasses.dataclass(frozen=True)
class Product:
    """The columns are in sections of channels that neither kind of group splits."""

    taps: int
    channels: int
    offset_groups: int
    weight_groups: int
    precision: Any  # as `checks.precision` gives it

    @property
    def layout(self) -> Columns:
        return Columns(self.channels, math.lcm(self.offset_groups, self.weight_groups))

    def suits_tensor_cores(self, dtype: np.dtype) -> bool:
        """Whether XLA, on a GPU, would multiply this dtype as they do: float32 as tf32."""
        if type(self.precision) is tuple:  # of each operand, which changes nothing in 16 bits
            return dtype.itemsize == 2 or lax.Precision.HIGHEST not in self.precision
        return self.precision in (_Preset.DEFAULT, _ALGORITHMS.get(dtype.name))

    def matrix(self, kernel: Array) -> Array:
        """`(weight groups, rows, features a group)`, with rows in the order of the columns."""
        groups, features = self.weight_groups, kernel.shape[-1] // self.weight_groups
        kernel = kernel.reshape(self.taps, self.layout.sections // groups, -1, groups, features)
        return kernel.transpose(3, 1, 0, 2, 4).reshape(groups, -1, features)

    def einsum(self, subscripts: str, a: Array, b: Array, dtype: Any = None) -> Array:
        """Subscripts are `q`ueries, `w`eight groups, the matrix's `r`ows and `f`eatures."""
        return jnp.einsum(subscripts, a, b, precision=self.precision, preferred_element_type=dtype)


def deform_conv(
    sampler: WindowSampler,
    product: Product,
    x: Array,
    offset: Array,
    kernel: Array,
    mask: Array | None = None,
) -> Queries:
    x, points = arrange_window(sampler, x, offset, mask)
    dtype = x.dtype

    def rows(shared: tuple[Array, Array], points: Points, chunk: Chunk) -> Array:
        x, matrix = shared
        samples = sample(sampler, x, chunk, points.coordinates, points.weights).astype(dtype)
        columns = samples.reshape(*samples.shape[:3], -1, product.layout.section).swapaxes(2, 3)
        columns = columns.reshape(columns.shape[0], product.weight_groups, -1)
        return product.einsum("qwr,wrf->qwf", columns, matrix.astype(dtype))

    shape = *offset.shape[:-1], kernel.shape[-1]
    columns = 2 * product.taps * product.channels * dtype.itemsize  # and their gradient
    sizes = Scratch(*(size + columns for size in scratch(sampler, x, points.coordinates)))
    return Queries(rows, (x, product.matrix(kernel)), points, shape, dtype, sizes)
