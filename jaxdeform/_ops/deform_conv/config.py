"""Which kernels `deform_conv` gets, and how much of the batch they take at once."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jaxdeform._ops.deform_conv.fused import config as fused
from jaxdeform._ops.deform_conv.fused.backward import FusedBackward, bytes_a_pixel
from jaxdeform._ops.deform_conv.fused.forward import FusedForward
from jaxdeform._ops.deform_conv.fused.layout import ByStep
from jaxdeform._ops.deform_conv.reference import Product
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import choose
from jaxdeform._sampling.config import gather
from jaxdeform._sampling.gather import Gather
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._sampling.scatter import config as scatter
from jaxdeform._sampling.scatter.kernels import Scatter
from jaxdeform._shapes.indexing import even_size

# The columns and the lists of as many whole images as fit in this are in memory at once.
_SCRATCH_BYTES = 768 * 2**20


@dataclasses.dataclass(frozen=True)
class ChunkSize:
    """The most that is in memory at once: some whole images, or some queries of one."""

    images: int
    queries: int


@dataclasses.dataclass(frozen=True)
class Config:
    """`Gather` is the route through columns in memory. The fused forward pass needs no chunks."""

    forward: FusedForward | Gather
    backward: FusedBackward | Gather
    scatter: Scatter
    forward_chunk: ChunkSize
    backward_chunk: ChunkSize
    transposes_dy: bool  # for the kernel's gradient from the columns


def select(
    sampler: Sampler,
    product: Product,
    x: Spec,
    points: Points,
    kernel: Spec,
    wanted: Sequence[bool],
    device: Device,
) -> Config:
    """For an `(images, pixels, groups, depth)` input. `wanted` is as the op orders its operands."""
    _, want_offset, want_kernel, *want_mask = wanted
    pixels = math.prod(points.shape[:2])
    columns = gather(sampler, x, points, product.layout)
    tiling = fused.select_tiling(product, x, kernel, device)
    column_bytes = product.taps * product.channels * x.dtype.itemsize
    list_bytes = product.taps * product.offset_groups * scatter.BYTES_A_SAMPLE

    forward = backward = columns
    if tiling and pixels * kernel.shape[-1] < 2**31:  # on the columns' route, XLA writes the output
        route = fused.select_forward(tiling, pixels, device)
        pays = fused.forward_pays(route, pixels, device)
        forward = choose(device, (route, pays), (columns, True))
    # The fused backward pass pays by reading each corner once, for both of its gradients.
    if tiling and want_kernel and (want_offset or any(want_mask)):
        chunk = _chunk(x, points, bytes_a_pixel(tiling) + list_bytes)
        both = fused.select_backward(tiling, chunk.images * chunk.queries, device)
        pays = fused.backward_pays(tiling, pixels, device)
        backward = choose(device, (both, pays), (columns, True))

    layout: Layout = product.layout
    if isinstance(backward, FusedBackward):
        layout = ByStep(x.shape[-1], backward.tiling.slab)
    else:
        chunk = _chunk(x, points, 2 * column_bytes + list_bytes)  # the columns and their cotangent
    its_x = Spec((chunk.images, *x.shape[1:]), x.dtype)
    its_points = jax.tree.map(
        lambda a: Spec((chunk.images, chunk.queries, *a.shape[2:]), a.dtype), points
    )
    return Config(
        forward,
        backward,
        scatter.select(sampler, its_x, its_points, layout, device),
        forward_chunk=_chunk(x, points, column_bytes),
        backward_chunk=chunk,
        transposes_dy=_transposes_dy(product, kernel, device),
    )


def _transposes_dy(product: Product, kernel: Spec, device: Device) -> bool:
    """Hopper's tensor cores read tf32 only along the sum, so a product that must transpose both of
    its operands is slow. That shows where they, and not the memory, limit it.
    """
    in_tf32 = kernel.dtype.itemsize == 4 and product.suits_tensor_cores(kernel.dtype)
    rows, features = math.prod(kernel.shape[:-1]), kernel.shape[-1] // product.weight_groups
    return in_tf32 and device.is_hopper and features > 128 and rows > 4 * features


def _chunk(x: Spec, points: Points, query_bytes: int) -> ChunkSize:
    images, queries, _, _ = points.shape
    if most := _SCRATCH_BYTES // (queries * query_bytes):
        return ChunkSize(even_size(images, most), queries)
    # Half is left for an image's float32 sums. Each chunk passes over all of those, so chunks grow
    # with a very large image, to twice its sums' bytes, which keeps the time linear.
    budget = max(_SCRATCH_BYTES // 2, 2 * 4 * math.prod(x.shape[1:]))
    return ChunkSize(1, even_size(queries, max(budget // query_bytes, 1)))
