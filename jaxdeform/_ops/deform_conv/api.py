"""Deformable convolution, and its columns on their own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform._kernels import gather
from jaxdeform._kernels.buckets import scratch_per_sample
from jaxdeform._kernels.fused import backward as fused_backward
from jaxdeform._kernels.fused import forward as fused_forward
from jaxdeform._kernels.fused.plan import Plan
from jaxdeform._kernels.layouts import Columns, Planes
from jaxdeform._kernels.samples import Points
from jaxdeform._runtime import launch as _launch
from jaxdeform._runtime.chunks import in_pieces
from jaxdeform._runtime.op import Implementation, Op, add_bias
from jaxdeform._sampling.op import SamplingOp, arrange_window, image_gradient
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.sampler import Border
from jaxdeform._shapes import checks
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import Padding, Steps, Window, window_size

# The columns and the sort of as many whole images as fit in this are in memory at once.
_SCRATCH_BYTES = 768 * 2**20


def deform_conv(
    x: ArrayLike,
    offset: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    border: Border = "zeros",
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
    reproducible: bool = True,
) -> Array:
    """A convolution whose taps each move by a learned offset, in 1-D, 2-D or 3-D.

    With `K` taps and `G` offset groups, input channel `c` moves with group `c // (C / G)`. Both
    `G` and the number of weight groups are read off the shapes.

    Args:
      x: `(..., *image, C)`, with any number of batch axes.
      offset: `(..., *out, G * K * rank)`, in pixels. Channel `(g * K + k) * rank + a` moves tap
        `k` (row-major) of group `g` along axis `a`, so pairs are (dy, dx) in 2-D.
      kernel: `(*window, C / weight groups, F)`.
      bias: `(F,)`.
      mask: `(..., *out, G * K)`, a factor for each sample (DCNv2). No sigmoid is applied.
      strides: an int, or one for each axis.
      padding: "SAME", "VALID", "CAUSAL" in 1-D, an int, or an int or (low, high) for each axis.
      kernel_dilation: an int, or one for each axis.
      border: how samples near the edge behave. "zeros" is torchvision's rule, "mmcv" is that of
        mmcv, detectron2 and Paddle, and "caffe" that of the 2017 layers.
      precision: of the matrix products, as in `jax.lax.dot`.
      implementation: "pallas", "xla", or None for the kernels wherever they run.
      reproducible: False allows atomics where they are faster, so that the gradient to `x` may
        differ in its last bits from run to run.

    Returns:
      `(..., *out, F)`, in the promoted dtype of `x` and `kernel`.

    Example:
      >>> x = jnp.arange(4.0).reshape(4, 1)  # one row of four pixels
      >>> jd.deform_conv(x, jnp.full((4, 1), 0.5), jnp.ones((1, 1, 1))).ravel().tolist()
      [0.5, 1.5, 2.5, 1.5]
    """
    x, kernel = checks.floating("x", x), checks.kernel(kernel)
    *size, group_channels, features = kernel.shape
    _, image, channels = checks.image(x, len(size))
    if channels % group_channels or features % (channels // group_channels):
        raise ValueError(
            f"kernel {kernel.shape} takes {group_channels} channels a group. That must divide x's "
            f"{channels} channels, and the number of groups must divide its {features} features. "
            f"Got x {x.shape}.{checks.channels_first(x.shape[-len(size) - 1] == group_channels)}"
        )
    window = Window.of(image, tuple(size), strides, padding, kernel_dilation)
    sampler, groups, offset, mask = _check_samples(window, border, x, offset, mask)
    checks.implementation(implementation)
    # The kernels are traced late, when a `default_matmul_precision` block may have ended.
    precision = precision or jax.default_matmul_precision.value or lax.Precision.DEFAULT
    precision = tuple(precision) if isinstance(precision, list) else precision
    op = DeformConv(sampler, bool(reproducible), groups, channels // group_channels, precision)
    return _deform_conv(op, implementation, x, offset, kernel, mask, checks.bias(bias, features))


def deform_im2col(
    x: ArrayLike,
    offset: ArrayLike,
    *,
    kernel_size: Sequence[int],
    mask: ArrayLike | None = None,
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    border: Border = "zeros",
    implementation: Implementation = None,
    reproducible: bool = True,
) -> Array:
    """The samples that `deform_conv` would multiply with its kernel.

    Args:
      x: `(..., *image, C)`.
      offset: `(..., *out, G * K * rank)`.
      kernel_size: the window, with a size for each spatial axis.
      mask: `(..., *out, G * K)`. It and the other options are as in `deform_conv`.

    Returns:
      `(..., *out, K, C)`, in the dtype of `x`.

    Example:
      >>> x = jnp.array([[10.0], [20.0], [40.0]])
      >>> offset = jnp.array([[0.0, 0.0], [0.5, -1.0]])
      >>> jd.deform_im2col(x, offset, kernel_size=(2,), padding="VALID")[..., 0].tolist()
      [[10.0, 20.0], [30.0, 20.0]]
    """
    x, size = checks.floating("x", x), window_size("kernel_size", kernel_size)
    batch, image, _ = checks.image(x, len(size))
    window = Window.of(image, size, strides, padding, kernel_dilation)
    sampler, _, offset, mask = _check_samples(window, border, x, offset, mask)
    checks.implementation(implementation)
    return _launch.call(
        DeformIm2col(sampler, bool(reproducible)), implementation, len(batch), x, offset, mask
    )[0]


def _check_samples(
    window: Window, border: Border, x: Array, offset: ArrayLike, mask: ArrayLike | None
) -> tuple[WindowSampler, int, Array, Array | None]:
    offset = checks.floating("offset", offset)
    groups = checks.offset_groups(window, x, offset, window.taps)
    if mask is not None:
        mask = checks.tap_weights("mask", mask, offset, window.rank)
    return WindowSampler.over(window, border), groups, offset, mask


@functools.partial(jax.jit, static_argnums=(0, 1))
def _deform_conv(
    op: "DeformConv",
    implementation: Implementation,
    x: Array,
    offset: Array,
    kernel: Array,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    dtype = jnp.result_type(x, kernel)
    operands = x.astype(dtype), offset, kernel.astype(dtype), mask
    (y,) = _launch.call(op, implementation, x.ndim - kernel.ndim + 1, *operands)
    return add_bias(y, bias)


@dataclasses.dataclass(frozen=True)
class DeformIm2col(SamplingOp):
    sampler: WindowSampler

    name = "deform_im2col"

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        return arrange_window(self.sampler, x, coordinates, weights)

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return *coordinates.shape[:-1], self.sampler.points, x.shape[-1]


@dataclasses.dataclass(frozen=True)
class DeformConv(Op):
    """Columns times a matrix. The columns are in blocks of channels that no group splits."""

    sampler: WindowSampler
    reproducible: bool
    groups: int
    weight_groups: int
    precision: Any

    name = "deform_conv"
    weights = (2,)

    def xla(self, x: Array, offset: Array, kernel: Array, mask: Array | None = None) -> list[Array]:
        layout = self._layout(x)
        x, points = arrange_window(self.sampler, x, offset, mask)
        samples = self.sampler.sample(x, points.coordinates, points.weights).astype(x.dtype)
        columns = samples.reshape(*samples.shape[:3], -1, layout.block).swapaxes(2, 3)
        columns = columns.reshape(len(columns), self.weight_groups, -1)
        y = self._product("qwr,wrf->qwf", columns, self._matrix(kernel))
        return [y.reshape(*offset.shape[:-1], -1)]

    def forward(
        self, x: Array, offset: Array, kernel: Array, mask: Array | None = None
    ) -> list[Array]:
        layout, matrix = self._layout(x), self._matrix(kernel)
        x, points = arrange_window(self.sampler, x, offset, mask)
        plan = Plan.of(x, kernel)
        if plan and fused_forward.is_faster(plan, points):
            return [fused_forward.convolve(plan, self.sampler, x, points, kernel)]

        def chunk(x: Array, points: Points, _: None) -> tuple[Array, None, None]:
            columns = self._rows(gather.columns(self.sampler, x, points, layout))
            # In this order `einsum` makes rows of features. The other has XLA transpose them.
            y = self._product("wrf,qwr->qwf", matrix, columns)
            return y.reshape(*points.shape[:2], -1), None, None

        query_bytes = self.sampler.points * layout.channels * x.dtype.itemsize
        return [_in_chunks(chunk, x, points, None, query_bytes)[0]]

    def backward(
        self, wanted: Sequence[bool], operands: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array | None]:
        x, offset, kernel, mask, *_ = *operands, None
        want_x, want_offset, want_kernel, *want_mask = wanted
        want_points = want_offset or any(want_mask)
        x, points = arrange_window(self.sampler, x, offset, mask)
        plan = Plan.of(x, kernel) if want_points and want_kernel else None
        plan = plan if plan and fused_backward.is_faster(plan, points) else None
        layout = self._layout(operands[0])

        def chunk(x: Array, points: Points, dy: Array) -> tuple[Points, Array | None, Array | None]:
            task, dx = (self.sampler, x, points), None
            dpoints, dkernel, dcolumns = (
                fused_backward.gradients(plan, *task, kernel, dy, want_x)
                if plan
                else self._gradients(x, points, layout, kernel, dy, want_points, want_kernel)
            )
            if want_x:
                rows = Planes(x.shape[-1]) if plan else layout
                dtype = x.dtype if points.first is None else jnp.float32  # bands are summed
                dx = image_gradient(*task, rows, dcolumns, dtype, self.reproducible)
            return dpoints, dx, dkernel

        # A query has its columns and their cotangent, or that and a padded copy of its `dy`.
        taps, dy = self.sampler.points, cotangents[0].reshape(*points.shape[:2], -1)
        numbers = 2 * taps * layout.channels + (plan.parts * plan.span if plan else 0)
        sort_bytes = taps * self.groups * scratch_per_sample(self.sampler)
        dpoints, dx, dkernel = _in_chunks(chunk, x, points, dy, numbers * x.itemsize + sort_bytes)
        return [dx, dpoints.coordinates, dkernel, dpoints.weights]

    def _gradients(
        self,
        x: Array,
        points: Points,
        layout: Columns,
        kernel: Array,
        dy: Array,
        want_points: bool,
        want_kernel: bool,
    ) -> tuple[Points, Array | None, Array]:
        """Those of the points, the kernel and the columns, with the products left to XLA."""
        dy, task = self._rows(dy), (self.sampler, x, points, layout)
        dcolumns = self._product("qwf,wrf->qwr", dy, self._matrix(kernel))
        dpoints, dkernel, columns = Points(None, None), None, None
        if want_points:
            dpoints, columns = gather.point_gradients(*task, dcolumns, with_columns=want_kernel)
        if want_kernel:
            columns = self._rows(gather.columns(*task) if columns is None else columns)
            dmatrix = self._product("qwr,qwf->wrf", columns, dy, dtype=jnp.float32)
            (dkernel,) = jax.linear_transpose(self._matrix, kernel.astype(jnp.float32))(dmatrix)
        return dpoints, dkernel, dcolumns

    def _layout(self, x: Array) -> Columns:
        return Columns(x.shape[-1], math.lcm(self.groups, self.weight_groups))

    def _matrix(self, kernel: Array) -> Array:
        """`(weight groups, rows, features a group)`, with rows in the order of the columns."""
        groups, features = self.weight_groups, kernel.shape[-1] // self.weight_groups
        blocks = math.lcm(self.groups, groups) // groups
        kernel = kernel.reshape(self.sampler.window.taps, blocks, -1, groups, features)
        return kernel.transpose(3, 1, 0, 2, 4).reshape(groups, -1, features)

    def _rows(self, array: Array) -> Array:
        """`(images, queries, ...)` as `(all queries, weight groups, the rest)`."""
        return array.reshape(array.shape[0] * array.shape[1], self.weight_groups, -1)

    def _product(self, subscripts: str, a: Array, b: Array, dtype: Any = None) -> Array:
        return jnp.einsum(subscripts, a, b, precision=self.precision, preferred_element_type=dtype)


def _in_chunks(
    function: Callable[[Array, Points, Any], tuple[Any, Any, Any]],
    x: Array,
    points: Points,
    rows: Array | None,
    query_bytes: int,
) -> tuple[Any, Any, Any]:
    """Calls `function(x, points, rows)` on whole images, or on bands of one that is too large.

    Its three results belong to each query, to each image, and to the whole batch.
    """
    queries = points.shape[1]
    images, band = _SCRATCH_BYTES // (queries * query_bytes), queries
    if not images:
        # Half is left for an image's float32 sums. Each band passes over all of those, so bands
        # grow with a very large image, which keeps the time linear.
        images, band = 1, max(_SCRATCH_BYTES // 2, 8 * math.prod(x.shape[1:])) // query_bytes

    def on_images(_: Any, piece: tuple[Array, Points, Any]) -> tuple[Any, Any]:
        x, *per_query = piece

        def on_band(first: Array | None, piece: Any) -> tuple[Any, Any]:
            points = piece[0]._replace(first=None if first is None else first[None])
            of_queries, *sums = function(x, points, piece[1])
            return of_queries, sums

        of_queries, (of_images, of_batch) = in_pieces(on_band, per_query, 1, band)
        return (of_queries, jax.tree.map(lambda a: a.astype(x.dtype), of_images)), of_batch

    (of_queries, of_images), of_batch = in_pieces(on_images, (x, points, rows), 0, images)
    return of_queries, of_images, of_batch
