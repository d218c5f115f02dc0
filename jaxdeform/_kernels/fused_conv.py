"""Deformable convolution's forward pass on Hopper, with the columns kept out of memory.

A warpgroup blends 64 pixels by 64 channels of one tap into shared memory, and hands that tile to
the tensor cores while it blends the next. A block's warpgroups share each tile of the kernel.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._indexing import cdiv, split_index
from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.patches import Patches
from jaxdeform._kernels.samples import Points, Sample, blend, take_corners
from jaxdeform._kernels.teams import Team, only
from jaxdeform._positions import WindowSampler

_TILE = 64
_WIDTH = 8  # channels a lane: eight lanes make a row of a tile, and a warpgroup a quarter of it
_STAGES = 3
_SWIZZLED = plgpu.TilingTransform((8, _TILE)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
_MOST_FEATURES = 256  # the widest accumulator that `wgmma` has
# With fewer blocks, half of the GPU would idle while each of them walks the whole window.
_FEWEST_BLOCKS = 64


def suits(x: Array, queries: int, features: int) -> bool:
    """Whether the kernel can take an `(images, pixels, groups, depth)` input, and gains by it."""
    return (
        lanes.capability() == (9, 0)
        and x.dtype.itemsize == 2
        and x.shape[-1] % _WIDTH == 0
        and features % _WIDTH == 0
        and features <= _MOST_FEATURES
        and cdiv(x.shape[0] * queries, _warpgroups(features) * _TILE) >= _FEWEST_BLOCKS
    )


def _warpgroups(features: int) -> int:
    """As many as the registers hold: blending waits on latency, which more warps hide."""
    return 4 if features <= 128 else 2


def convolve(sampler: WindowSampler, x: Array, points: Points, kernel: Array) -> Array:
    """`(images, queries, features)`, from a `(taps, channels, features)` kernel."""
    images, queries, _, taps = points.shape
    _, channels, features = kernel.shape
    chunks, span = cdiv(channels, _TILE), cdiv(features, _TILE) * _TILE
    steps, warpgroups = chunks * taps, _warpgroups(features)
    # A lane blends four rows of a tile. Lanes in one group of channels split the four stencils.
    vectors = x.shape[-1] // _WIDTH
    team = Team(_WIDTH, vectors, math.gcd(vectors, 4))
    patches = Patches.over(images, sampler.window.output, height=4 * warpgroups)

    def pixel_of(tile: Array, quarter: Any) -> Array:
        return patches.pixel(tile * _TILE + quarter * (_TILE // 4) + (lanes.iota() >> 3))

    def fused_conv(
        block: Array, warpgroup: Array, x: Ref, points: Points, kernel: Ref, out: Ref, *scratch: Ref
    ) -> None:
        tiles, weights, arrived, used = scratch
        tile, vector = block * warpgroups + warpgroup, lanes.iota() & 7
        own_pixels = [
            split_index(pixel_of(tile, first + team.member()), queries)
            for first in range(0, 4, team.size)
        ]

        def fetch(step: Array) -> None:
            chunk, tap = split_index(step, taps)
            slot = lax.rem(step, _STAGES)
            source = pl.ds((tap * chunks + chunk) * _TILE, _TILE)
            plgpu.copy_gmem_to_smem(kernel.at[source], weights.at[slot], arrived.at[slot])

        def gather(step: Array) -> list[Array]:
            chunk, tap = split_index(step, taps)
            group, column = split_index(chunk * (_TILE // _WIDTH) + vector, vectors)
            loaded = []
            for image, query in own_pixels:
                sample = Sample.read(sampler, points, image, query, group, tap)
                own = sample.corners(vectors), sample.weights()
                for member in range(team.size):
                    corners, shares = team.share(own, member)
                    loaded.append((take_corners(x, team, corners, column), shares))
            return [blend(values, shares).astype(x.dtype) for values, shares in loaded]

        def accumulate(accumulator: Ref) -> Array:
            def multiply(step: Array, _: None) -> None:
                slot, previous = lax.rem(step, _STAGES), lax.rem(step + (_STAGES - 1), _STAGES)
                samples = tiles.at[warpgroup, step & 1]
                lanes.store_tile(samples, gather(step))
                plgpu.wgmma_wait(0)
                plgpu.commit_smem()  # also a barrier: every warp is done with the step before
                plgpu.barrier_wait(arrived.at[slot])
                plgpu.wgmma(accumulator, samples, weights.at[slot])

                @pl.when((step > 0) & (step - 1 + _STAGES < steps))
                def refill() -> None:
                    plgpu.barrier_arrive(used.at[previous])

                    @pl.when(warpgroup == 0)
                    def _() -> None:
                        plgpu.barrier_wait(used.at[previous])
                        fetch(step - 1 + _STAGES)

            lanes.loop(steps, multiply, None)
            return accumulator[...]

        @pl.when(warpgroup == 0)
        def prefetch() -> None:
            for step in range(min(_STAGES, steps)):
                fetch(jnp.int32(step))

        result = pl.run_scoped(accumulate, plgpu.ACC((_TILE, span), jnp.float32)).astype(x.dtype)

        # Back through shared memory, to turn the accumulator's layout into whole rows.
        pixels = [pixel_of(tile, quarter) for quarter in range(4)]
        for part in range(span // _TILE):
            staging = tiles.at[warpgroup, (steps + part) % 2]
            staging[...] = result[:, part * _TILE : (part + 1) * _TILE]
            plgpu.commit_smem()
            column = part * (_TILE // _WIDTH) + vector
            for pixel, values in zip(pixels, lanes.load_tile(staging), strict=True):
                valid = (pixel < images * queries) & (column < features // _WIDTH)
                lanes.put(out, only(valid, pixel * (features // _WIDTH) + column), values)

    padding = (0, 0), (0, chunks * _TILE - channels), (0, span - features)
    kernel = jnp.pad(kernel, padding).reshape(steps * _TILE, -1)
    return lanes.run_blocks(
        fused_conv,
        (x, points, kernel),
        jax.ShapeDtypeStruct((images, queries, features), x.dtype),
        blocks=cdiv(patches.size, warpgroups * _TILE),
        warpgroups=warpgroups,
        scratch=[
            plgpu.SMEM((warpgroups, 2, _TILE, _TILE), x.dtype, transforms=_SWIZZLED),
            plgpu.SMEM((_STAGES, _TILE, span), x.dtype, transforms=_SWIZZLED),
            plgpu.Barrier(num_barriers=_STAGES),
            plgpu.Barrier(num_arrivals=warpgroups, num_barriers=_STAGES),
        ],
    )
