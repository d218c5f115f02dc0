"""Where the fused kernels pay, and their tiles."""

import math

from jaxdeform._mosaic import outer_products, shared_memory, tiles, wgmma
from jaxdeform._mosaic.products import Mma, Products, Wgmma
from jaxdeform._mosaic.tiles import LINE, ROWS
from jaxdeform._ops.deform_conv.fused.backward import FusedBackward
from jaxdeform._ops.deform_conv.fused.forward import FusedForward
from jaxdeform._ops.deform_conv.fused.pipeline import ByThreads, ByTma, Pipeline
from jaxdeform._ops.deform_conv.fused.tiling import Tiling
from jaxdeform._ops.deform_conv.reference import Product
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import SHORT_KERNEL_WARPGROUPS
from jaxdeform._shapes.indexing import cdiv

# With more, `mma`'s loads of the matrix take longer than writing the columns would.
_MOST_MMA_FEATURES = 128
# Channels must fill this much of their tiles, or the kernels would mostly gather padding.
_LEAST_FILL = 5 / 8
# In a split of the forward pass. With fewer, adding up the splits would take what they gain.
_FEWEST_STEPS = 9
# With fewer products of tiles, loading the kernel and storing its gradient would dominate.
_FEWEST_BACKWARD_PRODUCTS = 1024
# Starting a backward block and storing its sums take about as long as this many tiles of pixels.
_BLOCK_OVERHEAD_TILES = 4


def select_tiling(product: Product, x: Spec, kernel: Spec, device: Device) -> Tiling | None:
    """None if the fused kernels cannot take the call."""
    (*_, groups, depth), (*_, inputs, features) = x.shape, kernel.shape
    width = tiles.width(x.dtype)
    tile = LINE * width
    merged = 1 if product.weight_groups == 1 else tile // math.gcd(inputs, tile)
    parts, rest = divmod(product.weight_groups, merged)
    if (
        (x.dtype.itemsize == 4 and not product.allows_tf32)
        or depth % width
        or rest
        or features % (parts * width)
        or features > parts * (wgmma.MAX_COLUMNS if _is_hopper(device) else _MOST_MMA_FEATURES)
        # The zeros between merged groups would pass one offset group's NaN to the others.
        or (merged > 1 and depth % (merged * inputs))
    ):
        return None
    one_group_a_step = groups == 1 or depth % tile == 0
    channels, features = merged * inputs, features // parts
    return Tiling(x.dtype, product.taps, parts, merged, channels, features, one_group_a_step)


def select_forward(tiling: Tiling, pixels: int, device: Device) -> FusedForward:
    # As many as the registers hold: blending waits on latency, which more warps hide.
    warpgroups = 4 if tiling.padded_features <= 128 else 2
    blocks = tiling.parts * cdiv(pixels, warpgroups * ROWS)
    most = max(1, min(device.multiprocessors // blocks, tiling.steps // _FEWEST_STEPS))
    return FusedForward(
        tiling,
        _products(device),
        _pipeline(tiling.padded_features, LINE, warpgroups, device),
        # A warpgroup's 64 pixels are then two rows' worth of a patch that is 32 pixels wide.
        patch_height=2 * warpgroups,
        splits=max(n for n in range(1, most + 1) if tiling.steps % n == 0),
        prefetch=False,
    )


def forward_pays(config: FusedForward, pixels: int, device: Device) -> bool:
    """Not if half of the GPU would idle."""
    patches = cdiv(pixels, config.pipeline.warpgroups * ROWS)
    blocks = patches * config.tiling.parts * config.splits
    return _is_full(config.tiling) and 2 * blocks >= device.multiprocessors


def select_backward(tiling: Tiling, pixels: int, device: Device) -> FusedBackward | None:
    """None if the fused kernel cannot take the call."""
    features, in_float32 = tiling.padded_features, tiling.dtype.itemsize == 4
    if not tiling.one_group_a_step or (
        in_float32 and features > outer_products.MAX_FLOAT32_COLUMNS
    ):
        return None

    # As many as the registers and the shared memory hold. A warp takes as long over a tile however
    # many there are, and one warpgroup alone would leave the multiprocessor waiting.
    for warpgroups in (3, 2) if features <= 128 else (2,):
        blocks = tiling.parts * cdiv(tiling.steps, warpgroups)
        config = FusedBackward(
            tiling,
            _products(device),
            _pipeline(ROWS, features // tiling.width, warpgroups, device),
            splits=_backward_splits(blocks, cdiv(pixels, ROWS), device),
            # Only a narrow gradient leaves registers for the corners of both of a thread's rows.
            prefetched_rows=2 if features <= 64 else 1,
            dot_warpgroups=SHORT_KERNEL_WARPGROUPS,
            dots_in_flight=4,  # all of them, up to 256 channels in 16 bits
        )
        if shared_memory.blocks_that_fit(config.arrays(), device.shared_memory):
            return config
    return None


def backward_pays(tiling: Tiling, pixels: int) -> bool:
    products = tiling.parts * tiling.steps * pixels // ROWS
    return _is_full(tiling) and products >= _FEWEST_BACKWARD_PRODUCTS


def _backward_splits(blocks: int, tiles: int, device: Device) -> int:
    def time(splits: int) -> int:
        waves = cdiv(splits * blocks, device.multiprocessors)
        return waves * (cdiv(tiles, splits) + _BLOCK_OVERHEAD_TILES)

    return min(range(1, device.multiprocessors + 1), key=time)


def _is_full(tiling: Tiling) -> bool:
    return tiling.channels >= _LEAST_FILL * tiling.channel_tiles * tiling.tile


def _is_hopper(device: Device) -> bool:
    return device.capability == (9, 0)  # no other has `wgmma`


def _products(device: Device) -> Products:
    return Wgmma() if _is_hopper(device) else Mma()


def _pipeline(rows: int, vectors: int, warpgroups: int, device: Device) -> Pipeline:
    """Hopper's warpgroups drift apart by a tile, which takes a third stage."""
    if _is_hopper(device):
        return ByTma(rows, vectors, warpgroups, stages=3)
    return ByThreads(rows, vectors, warpgroups, stages=2)
