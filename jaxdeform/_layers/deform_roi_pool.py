"""The deformable RoI pooling layer."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxdeform import roi_align
from jaxdeform._layers.base import Builder, Layer, lecun_normal, zeros
from jaxdeform._layers.fields import check_computation
from jaxdeform._ops.roi_align.api import check_options
from jaxdeform._ops.roi_align.boxes import Binning
from jaxdeform._runtime.op import Implementation, widen
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.indexing import Shape
from jaxdeform.points._locate import in_bins


@dataclasses.dataclass(eq=False, repr=False)
class DeformRoIPool(Layer):
    output_size: int | Sequence[int]
    spatial_scale: float | Sequence[float] = 1.0
    sampling_ratio: int | None = None
    hidden_features: int = 1024
    modulated: bool = True
    offset_scale: float = 0.1
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = lecun_normal
    bias_init: Initializer = zeros
    implementation: Implementation = None

    def _binning(self, sizes: Sequence[Shape] | None = None) -> Binning:
        """Checks the op's options. Before a call, maps of one pixel stand in for `sizes`."""
        count = len(self.spatial_scale) if isinstance(self.spatial_scale, tuple) else 1
        options = self.output_size, self.spatial_scale, self.sampling_ratio
        return check_options(sizes or [(1, 1)] * max(count, 1), *options, True, self.offset_scale)

    def _bins(self) -> int:
        return math.prod(self._binning().output_size)

    def _setup(self, add: Builder, channels: int) -> None:
        bins, hidden = self._bins(), self.hidden_features
        checks.positive("hidden_features", hidden)
        check_computation(self, self.precision)
        inits = {"kernel_init": self.kernel_init, "bias_init": self.bias_init}

        add.predictor("offset_fc", (bins * channels, hidden, hidden, 2 * bins), **inits)
        if self.modulated:
            add.predictor("mask_fc", (bins * channels, hidden, bins), **inits)
        else:
            add.absent("mask_fc")

    def _forward(self, parts: Any, maps: list[Array], boxes: Array, levels: Array | None) -> Array:
        boxes = as_array(boxes)
        pool = functools.partial(
            roi_align,
            [level.astype(self.dtype or level.dtype) for level in maps],
            boxes,
            self.output_size,
            spatial_scale=self.spatial_scale,
            sampling_ratio=self.sampling_ratio,
            levels=levels,
            offset_scale=self.offset_scale,
            implementation=self.implementation,
        )
        regular = pool()
        bins = regular.shape[:-1]
        features = regular.reshape(*bins[:-2], math.prod(regular.shape[-3:]))
        offset = widen(parts.offset_fc(features)).reshape(*bins, 2)
        y, mask = pool(offset=offset), None
        if self.modulated:
            mask = jax.nn.sigmoid(widen(parts.mask_fc(features))).reshape(bins)
            y = (widen(y) * mask[..., None]).astype(y.dtype)
        sizes = [level.shape[-3:-1] for level in maps]
        self._sow_points(lambda: in_bins(self._binning(sizes), boxes, offset, mask))
        return y
