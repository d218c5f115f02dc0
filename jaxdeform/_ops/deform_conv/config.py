"""Which kernels `deform_conv` gets, and how much of the batch they take at once."""

import dataclasses
import math
from collections.abc import Sequence

from jaxdeform._mosaic.wgmma import MAX_COLUMNS, TILE, WIDTH
from jaxdeform._ops.deform_conv.fused.backward import FusedBackward
from jaxdeform._ops.deform_conv.fused.forward import FusedForward
from jaxdeform._ops.deform_conv.fused.planes import Planes
from jaxdeform._ops.deform_conv.fused.tiling import Tiling
from jaxdeform._ops.deform_conv.reference import Product
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS, gather
from jaxdeform._sampling.gather import Gather
from jaxdeform._sampling.image_gradient import ImageGradient
from jaxdeform._sampling.image_gradient import config as image_gradient
from jaxdeform._sampling.image_gradient.by_sorting.buckets import scratch_per_sample
from jaxdeform._sampling.layouts import Layout
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import cdiv, even_part

# The columns and the sort of as many whole images as fit in this are in memory at once.
_SCRATCH_BYTES = 768 * 2**20
# Channels must fill this much of their tiles, or the fused kernels would mostly gather padding.
_LEAST_FILL = 5 / 8
# With fewer blocks, half of the GPU would idle while each of them walks the whole window.
_FEWEST_FORWARD_BLOCKS = 64
# With fewer products of tiles, loading the kernel and storing its gradient would dominate.
_FEWEST_BACKWARD_PRODUCTS = 1024
# Starting a backward block and storing its sums take about as long as this many tiles of pixels.
_BLOCK_OVERHEAD_TILES = 4
# One tile is in use while two are on their way. That takes up to 96 KB of shared memory.
_STAGES = 3


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The most that is in memory at once: some whole images, or some queries of one."""

    images: int
    queries: int


@dataclasses.dataclass(frozen=True)
class Config:
    """`Gather` is the route through columns in memory. The fused forward pass needs no chunks."""

    forward: FusedForward | Gather
    backward: FusedBackward | Gather
    image_gradient: ImageGradient
    forward_chunk: Chunk
    backward_chunk: Chunk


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
    pixels, columns = math.prod(points.shape[:2]), gather(sampler, x, product.layout)
    forward: FusedForward | Gather = columns
    backward_tiling = None
    tiling = fused_tiling(x, kernel, device)
    if tiling and tiling.channels >= _LEAST_FILL * tiling.channel_tiles * TILE:
        fused = fused_forward(tiling)
        if tiling.parts * cdiv(pixels, fused.warpgroups * TILE) >= _FEWEST_FORWARD_BLOCKS:
            forward = fused
        # The fused backward pass pays by reading each corner once, for both of its gradients.
        both = want_kernel and (want_offset or any(want_mask))
        enough = tiling.parts * tiling.steps * pixels >= _FEWEST_BACKWARD_PRODUCTS * TILE
        if both and enough and tiling.one_group_a_step:
            backward_tiling = tiling

    # Going back, a query has its columns and their cotangent, or that and a padded copy of `dy`.
    column_bytes = product.taps * product.channels * x.dtype.itemsize
    query_bytes = 2 * column_bytes
    query_bytes += product.taps * product.offset_groups * scratch_per_sample(sampler)
    if backward_tiling:
        query_bytes += backward_tiling.parts * backward_tiling.padded_features * x.dtype.itemsize
    chunk = _chunk(x, points, query_bytes)

    backward: FusedBackward | Gather = columns
    layout: Layout = product.layout
    if backward_tiling:
        backward = fused_backward(backward_tiling, chunk.images * chunk.queries, device)
        layout = Planes(x.shape[-1])
    its_x = Spec((chunk.images, *x.shape[1:]), x.dtype)
    shape = chunk.images, chunk.queries, *points.coordinates.shape[2:]
    its_points = Points(Spec(shape, points.coordinates.dtype), None)
    to_image = image_gradient.select(sampler, its_x, its_points, layout, device)
    return Config(forward, backward, to_image, _chunk(x, points, column_bytes), chunk)


def fused_tiling(x: Spec, kernel: Spec, device: Device) -> Tiling | None:
    """None if the fused kernels cannot take the call."""
    *_, groups, depth = x.shape
    *window, inputs, features = kernel.shape
    weight_groups = groups * depth // inputs
    merged = 1 if weight_groups == 1 else TILE // math.gcd(inputs, TILE)
    parts, rest = divmod(weight_groups, merged)
    if (
        device.capability != (9, 0)  # no other has `wgmma`
        or x.dtype.itemsize != 2
        or depth % WIDTH
        or rest
        or features % (parts * WIDTH)
        or features > parts * MAX_COLUMNS
        # The zeros between merged groups would pass one offset group's NaN to the others.
        or (merged > 1 and depth % (merged * inputs))
    ):
        return None
    one_group_a_step = groups == 1 or depth % TILE == 0
    channels, features = merged * inputs, features // parts
    return Tiling(math.prod(window), parts, merged, channels, features, one_group_a_step)


def fused_forward(tiling: Tiling) -> FusedForward:
    # As many as the registers hold: blending waits on latency, which more warps hide.
    warpgroups = 4 if tiling.padded_features <= 2 * TILE else 2
    # A warpgroup's 64 pixels are then two rows' worth of a patch that is 32 pixels wide.
    return FusedForward(tiling, warpgroups, _STAGES, patch_height=2 * warpgroups)


def fused_backward(tiling: Tiling, pixels: int, device: Device) -> FusedBackward:
    # As many as the registers hold. A warp takes as long over a tile however many there are.
    warpgroups = 3 if tiling.padded_features <= 2 * TILE else 2
    blocks, tiles = tiling.parts * cdiv(tiling.steps, warpgroups), cdiv(pixels, TILE)

    def time(splits: int) -> int:
        waves = cdiv(splits * blocks, device.multiprocessors)
        return waves * (cdiv(tiles, splits) + _BLOCK_OVERHEAD_TILES)

    return FusedBackward(
        tiling,
        warpgroups,
        _STAGES,
        splits=min(range(1, device.multiprocessors + 1), key=time),
        # Only a narrow gradient leaves registers for the corners of both of a thread's rows.
        prefetched_rows=2 if tiling.padded_features == TILE else 1,
        dot_warpgroups=SHORT_KERNEL_WARPGROUPS,
        dots_in_flight=4,  # all of them, up to 256 channels
    )


def _chunk(x: Spec, points: Points, query_bytes: int) -> Chunk:
    images, queries, _, _ = points.shape
    if most := _SCRATCH_BYTES // (queries * query_bytes):
        return Chunk(even_part(images, most), queries)
    # Half is left for an image's float32 sums. Each chunk passes over all of those, so chunks grow
    # with a very large image, to twice its sums' bytes, which keeps the time linear.
    budget = max(_SCRATCH_BYTES // 2, 2 * 4 * math.prod(x.shape[1:]))
    return Chunk(1, even_part(queries, max(budget // query_bytes, 1)))
