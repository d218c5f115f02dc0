"""Works a result out again, from its own weight group alone.

The zeros between merged groups turn one group's infinity or NaN into NaN in the others. Clearing
such values would slow every step. So a thread looks for NaN once, at its end, and only if it finds
any does it go over its results again, a number at a time.

    kernel  (*window, channels a group, features), as the caller gave it
"""

from collections.abc import Callable

from jax import Array

from jaxdeform._mosaic import memory, registers, warp
from jaxdeform._mosaic.loops import loop
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._ops.deform_conv.fused.tiling import Tiling
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points, Sample, blend
from jaxdeform._shapes.indexing import Index, ravel, split_index


def if_nan(witness: Array, count: int, redo: Callable[[Array, Array], None]) -> None:
    """`redo(i, spoiled)` for each `i` below `count`, in the warps with a `witness` that is NaN."""
    spoiled = witness != witness
    loop(count * warp.anywhere(spoiled), lambda i, _: redo(i, spoiled), None)


def output(
    tiling: Tiling,
    sampler: Sampler,
    x: Ref,
    points: Points,
    kernel: Ref,
    pixel: Array,
    feature: Array,
    valid: Array,
) -> Array:
    """y[pixel, feature]"""
    inputs, depth = kernel.shape[-2], x.shape[-1]
    weight_group, _ = split_index(feature, tiling.features // tiling.merged)
    group, first = split_index(weight_group * inputs, depth)

    def add_tap(tap: Array, y: Array) -> Array:
        sample = Sample.at(sampler, points, *split_index(pixel, points.shape[1]), group, tap)
        corners = [masked(corner + first, valid) for corner in sample.corners(depth)]

        def add_channel(c: Array, y: Array) -> Array:
            value = blend([memory.load(x, at + c, 1) for at in corners], sample.coefficients())
            return y + value * _weight(kernel, tap, c, feature, valid)

        return loop(inputs, add_channel, y)

    return loop(tiling.taps, add_tap, registers.zeros(1))


def column_cotangent(
    tiling: Tiling, kernel: Ref, dy: Ref, pixel: Array, tap: Array, channel: Array, valid: Array
) -> Array:
    """dcolumns[pixel, tap, channel], from a `dy` whose bundles are padded."""
    outputs = tiling.features // tiling.merged
    weight_group, c = split_index(channel, kernel.shape[-2])
    bundle, place = split_index(weight_group, tiling.merged)
    first = ravel((pixel, bundle, place * outputs), (-1, tiling.bundles, tiling.padded_features))

    def add_feature(f: Array, total: Array) -> Array:
        incoming = registers.widen(memory.load(dy, first + f, 1, where=valid))
        return total + incoming * _weight(kernel, tap, c, weight_group * outputs + f, valid)

    return loop(outputs, add_feature, registers.zeros(1))


def _weight(kernel: Ref, tap: Index, channel: Index, feature: Array, valid: Array) -> Array:
    index = ravel((tap, channel, feature), (-1, *kernel.shape[-2:]))
    return registers.widen(memory.load(kernel, index, 1, where=valid))
