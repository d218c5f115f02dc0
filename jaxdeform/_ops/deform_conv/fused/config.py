"""Where the fused kernels pay, and their tiles."""

import dataclasses
import math

from jaxdeform._mosaic import outer_products, tiles, wgmma
from jaxdeform._mosaic.products import Mma, Products, Wgmma
from jaxdeform._mosaic.ptx import VECTOR_BYTES
from jaxdeform._mosaic.tiles import LINE, ROWS
from jaxdeform._ops.deform_conv.fused.backward import FusedBackward
from jaxdeform._ops.deform_conv.fused.forward import FusedForward
from jaxdeform._ops.deform_conv.fused.pipeline import ByThreads, ByTma, Pipeline
from jaxdeform._ops.deform_conv.fused.tiling import Tiling
from jaxdeform._ops.deform_conv.reference import Product
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.routes import fits
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS
from jaxdeform._shapes.indexing import cdiv

# With more, `mma`'s loads of the matrix take longer than writing the columns would.
_MOST_MMA_FEATURES = 128
_MOST_MMA_BACKWARD_FEATURES = {2: 64, 4: 128}  # by the bytes of a number
# The share of multiprocessors with work, by the same, below which the columns are faster.
_LEAST_BUSY = {2: 0.95, 4: 0.7}
# A block that splits its steps is sooner done, so it needs only this much of that share.
_SPLIT_SHARE = 0.7
# Channels must fill this much of their slabs, or the kernels would mostly gather padding.
_LEAST_FILL = 5 / 8
# With fewer products of tiles, loading the kernel and storing its gradient would dominate.
_FEWEST_BACKWARD_PRODUCTS = 1024
# Starting a backward block and storing its sums take about as long as this many tiles of pixels.
_BLOCK_OVERHEAD_TILES = 4
_LARGE_TILE_BYTES = 2**15


def select_tiling(product: Product, x: Spec, kernel: Spec, device: Device) -> Tiling | None:
    """None if the fused kernels cannot take the call."""
    (*_, groups, depth), (*_, inputs, features) = x.shape, kernel.shape
    width = tiles.width(x.dtype)
    slab = LINE * width
    merged = 1 if product.weight_groups == 1 else slab // math.gcd(inputs, slab)
    bundles, rest = divmod(product.weight_groups, merged)
    if (
        not device.has_mma
        or not product.suits_tensor_cores(x.dtype)
        or depth % width
        or rest
        or features % (bundles * width)
        or features > bundles * (wgmma.MAX_COLUMNS if device.is_hopper else _MOST_MMA_FEATURES)
        # The zeros between merged groups would pass one offset group's NaN to another's gradient.
        or (merged > 1 and depth % (merged * inputs))
    ):
        return None
    one_group_a_step = groups == 1 or depth % slab == 0
    channels, features = merged * inputs, features // bundles
    sizes = bundles, merged, channels, features, depth // width
    in_pairs = x.dtype == "bfloat16"  # in float16, a small mask's coefficients would underflow
    return Tiling(x.dtype, product.taps, 2 ** (kernel.ndim - 2), *sizes, one_group_a_step, in_pairs)


def select_forward(tiling: Tiling, pixels: int, device: Device) -> FusedForward:
    # As many as the registers hold, since blending waits on latency, which more warps hide. But a
    # warpgroup is faster alone, so few pixels are spread over all the multiprocessors.
    most = 4 if tiling.padded_features <= 128 else 2
    warpgroups = min(most, cdiv(tiling.bundles * cdiv(pixels, ROWS), device.multiprocessors))
    splits = _forward_splits(tiling, warpgroups, device)
    pipeline = _pipeline(splits * tiling.padded_features, LINE, splits * warpgroups, device)
    # A block's pixels are then a patch that is 32 wide, or 16 for one warpgroup.
    patch_height = max(2 * warpgroups, 4)
    return FusedForward(tiling, _products(device), pipeline, patch_height, splits)


def _forward_splits(tiling: Tiling, warpgroups: int, device: Device) -> int:
    """Two, for a warpgroup that would be alone. More cost as much to add up as they save.

    A stage then holds two tiles of the matrix, for which only Hopper is sure to have room.
    """
    return 2 if warpgroups == 1 and tiling.steps % 2 == 0 and device.is_hopper else 1


def forward_pays(config: FusedForward, pixels: int, device: Device) -> bool:
    """A block walks the whole window, so most multiprocessors must have one."""
    tiling = config.tiling
    share = _LEAST_BUSY[tiling.dtype.itemsize] * (_SPLIT_SHARE if config.splits > 1 else 1)
    enough = tiling.bundles * pixels * tiling.fill >= share * device.multiprocessors * ROWS
    return enough and tiling.fill >= _LEAST_FILL


def select_backward(tiling: Tiling, pixels: int, device: Device) -> FusedBackward | None:
    """None if the fused kernel cannot take the call."""
    features, in_float32 = tiling.padded_features, tiling.dtype.itemsize == 4
    too_wide = in_float32 and features > outer_products.MAX_FLOAT32_COLUMNS
    if too_wide or not tiling.one_group_a_step:
        return None
    # The dots widen each corner anyway, and clearing those outside would cost registers.
    tiling = dataclasses.replace(tiling, in_pairs=False)

    # As many as the registers and the shared memory hold. A warp takes as long over a tile however
    # many there are, and one warpgroup alone would leave the multiprocessor waiting.
    for warpgroups in (3, 2) if features <= 128 else (2,):
        blocks = tiling.bundles * cdiv(tiling.steps, warpgroups)
        # What leaves registers for the corners of both of a thread's rows.
        narrow = 128 if warpgroups == 2 else 64 if device.is_hopper else 0
        config = FusedBackward(
            tiling,
            _products(device),
            _pipeline(ROWS, features // tiling.width, warpgroups, device),
            splits=_backward_splits(blocks, cdiv(pixels, ROWS), device),
            prefetched_rows=2 if features <= narrow else 1,
            dot_warpgroups=SHORT_KERNEL_WARPGROUPS,
            dots_in_flight=4,  # all of them, up to 256 channels in 16 bits
        )
        if fits(config, device):
            return config
    return None


def backward_pays(tiling: Tiling, pixels: int, device: Device) -> bool:
    enough = tiling.bundles * tiling.steps * pixels >= _FEWEST_BACKWARD_PRODUCTS * ROWS
    narrow = tiling.padded_features <= _MOST_MMA_BACKWARD_FEATURES[tiling.dtype.itemsize]
    return enough and tiling.fill >= _LEAST_FILL and (narrow or device.is_hopper)


def _backward_splits(blocks: int, tiles: int, device: Device) -> int:
    def time(splits: int) -> int:
        waves = cdiv(splits * blocks, device.multiprocessors)
        return waves * (cdiv(tiles, splits) + _BLOCK_OVERHEAD_TILES)

    return min(range(1, device.multiprocessors + 1), key=time)


def _products(device: Device) -> Products:
    return Wgmma() if device.is_hopper else Mma()


def _pipeline(rows: int, vectors: int, warpgroups: int, device: Device) -> Pipeline:
    if not device.is_hopper:
        return ByThreads(rows, vectors, warpgroups, stages=2)
    # One tile is in use while two are on their way. More would take from the L1 cache, which only
    # a warpgroup that is alone, and so quicker over a tile, can spare. Of the largest tiles, even
    # a third takes too much.
    is_large = rows * vectors * VECTOR_BYTES > _LARGE_TILE_BYTES
    stages = 2 if is_large else 3 if warpgroups > 1 else 4
    return ByTma(rows, vectors, warpgroups, stages)
