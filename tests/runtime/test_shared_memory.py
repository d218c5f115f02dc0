"""Whatever a `select` takes fits the card. This reads the lists that the kernels really allocate.

`tests/compile` holds `shared_memory.size` to Mosaic's own count.
"""

import functools
import math
import random

import pytest

import jaxdeform as jd
from jaxdeform._mosaic import shared_memory
from jaxdeform._runtime import device as cards
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Kernels, Spec
from tests.support.geometry import TF32, Conv
from tests.support.harness import bf16, f16, f32, thorough
from tests.support.launches import launched

pytestmark = pytest.mark.filterwarnings("ignore:.*(channels-first|Compute it in float32)")

# With each one's limit, from the CUDA programming guide.
CARDS = {
    cards.T4: 65_536,
    cards.A100: 166_912,
    cards.RTX3090: 101_376,
    cards.L4: 101_376,
    cards.H100: 232_448,
    cards.B200: 232_448,
    cards.RTX5090: 101_376,
    # Where JAX's first device is an old card for the display, Mosaic allows only what that has.
    Device((9, 0), 132, mosaic_bound=49_152): 49_152,
}
CHANNELS = 1, 2, 3, 4, 7, 8, 12, 16, 24, 32, 40, 64, 96, 128, 256


def assert_fits(function, types, card, route=None):
    call = functools.partial(function, implementation=Kernels(card, route))
    kernels = launched(lambda arrays: call(**arrays), types, card)
    sizes = {kernel.name: shared_memory.size(kernel.scratch) for kernel in kernels}
    assert sizes and max(sizes.values()) <= CARDS[card], (sizes, function, types, card, route)
    return sizes


def image(draw, ranks=(1, 2, 2, 3)):
    rank = draw.choice(ranks)
    return tuple(round(2 ** draw.uniform(0, {1: 16, 2: 9, 3: 6}[rank])) for _ in range(rank))


def conv_case(draw, dtype):
    size, offset_groups = image(draw), draw.choice([1, 1, 1, 2, 4, 8, 16])
    channels = offset_groups * draw.choice(CHANNELS[: 15 if offset_groups < 4 else 10])
    groups = math.gcd(channels, draw.choice([1, 1, 1, 4, 32]))
    return Conv(
        (draw.choice([1, 4, 16]), *size, channels),
        tuple(draw.choice([1, 3, 3, 5]) for _ in size),
        groups * draw.choice(CHANNELS[3:]),
        strides=(draw.choice([1, 1, 2]),) * len(size),
        groups=groups,
        offset_groups=offset_groups,
        mask=draw.random() < 0.7,
        dtype=dtype,
        **TF32,
    )


def deform_conv(draw, dtype):
    case = conv_case(draw, dtype)
    return case.function(None), case.types()


def deform_im2col(draw, dtype):
    case = conv_case(draw, dtype)
    types = {name: array for name, array in case.types().items() if name != "kernel"}
    return functools.partial(jd.deform_im2col, kernel_size=case.size, **case.options), types


def deform_aggregate(draw, dtype):
    case = conv_case(draw, dtype)
    case.mask = True
    x, offset, _, weights = case.types().values()
    function = functools.partial(jd.deform_aggregate, kernel_size=case.size, **case.options)
    return function, {"x": x, "offset": offset, "weights": weights}


def deform_attention(draw, dtype):
    levels, heads = [image(draw, [2]) for _ in range(draw.randint(1, 4))], draw.choice([1, 8])
    points = 2, round(2 ** draw.uniform(0, 15)), heads, len(levels), draw.randint(1, 6)
    value = Spec((2, sum(map(math.prod, levels)), heads, draw.choice(CHANNELS[:12])), dtype)
    options = {"level_shapes": levels, "method": draw.choice(["bilinear", "default", "discrete"])}
    types = {"value": value, "locations": Spec((*points, 2), f32), "weights": Spec(points, dtype)}
    return functools.partial(jd.deform_attention, **options), types


def grid_sample(draw, dtype):
    size, batch = image(draw, [2, 3]), draw.choice([1, 8])
    grid = batch, *draw.choice([size, size, image(draw, [2])]), len(size)
    options = {
        "mode": draw.choice(["bilinear", "bicubic", "bicubic", "nearest"]),
        "padding_mode": draw.choice(["zeros", "border", "reflection", "wrap"]),
    }
    types = {"x": Spec((batch, *size, draw.choice(CHANNELS)), dtype), "grid": Spec(grid, f32)}
    return functools.partial(jd.grid_sample, **options), types


def splat(draw, dtype):
    size = draw.choice([1, 8]), *image(draw, [2, 3])
    types = {"x": Spec((*size, draw.choice(CHANNELS)), dtype)}
    return jd.splat, types | {"flow": Spec((*size, len(size) - 1), f32)}


def map_coordinates(draw, dtype):
    size = image(draw)
    order, points = draw.randint(0, 3 if len(size) == 3 else 5), draw.choice([size, image(draw)])
    options = {"order": order, "mode": draw.choice(["mirror", "grid-constant"]), "prefilter": False}
    types = {"input": Spec(size, dtype), "coordinates": Spec((len(size), *points), f32)}
    return functools.partial(jd.ndimage.map_coordinates, **options), types


def depthwise_conv(draw, dtype):
    size, channels = image(draw, [1, 2, 2]), draw.choice(CHANNELS[5:])
    window = tuple(draw.choice([3, 5, 7, 13, 31, 51, 63]) for _ in size)
    shapes = {"x": (draw.choice([1, 8, 64]), *size, channels), "kernel": (*window, 1, channels)}
    function = functools.partial(jd.depthwise_conv, activation=draw.choice([None, "silu"]))
    return function, {name: Spec(shape, dtype) for name, shape in shapes.items()}


# The other ops' kernels have no shared memory.
TO_IMAGE = None, None, "shared-memory", "products"
SWEEPS = {
    deform_conv: (*TO_IMAGE[:3], "fused"),
    deform_im2col: TO_IMAGE,
    deform_aggregate: TO_IMAGE,
    deform_attention: TO_IMAGE,
    grid_sample: TO_IMAGE,
    splat: TO_IMAGE[:3],
    map_coordinates: TO_IMAGE[:3],
    depthwise_conv: (None, "tensor-cores"),
}


@pytest.mark.parametrize("op", SWEEPS, ids=lambda op: op.__name__)
@pytest.mark.parametrize("seeds", [range(16), thorough(range(16, 64))], ids=["few", "more"])
def test_every_select_fits_every_card(op, seeds):
    largest = 0
    for seed in seeds:
        draw, card = random.Random(seed), list(CARDS)[seed % len(CARDS)]
        call = op(draw, draw.choice([f32, bf16, f16]))
        largest = max(largest, *assert_fits(*call, card, draw.choice(SWEEPS[op])).values())
    assert largest > 2**15


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Conv((4, 64, 64, 64), (3, 3), 64, offset_groups=8, **TF32),
        Conv((4, 16, 32, 32, 32), (3, 3, 3), 32, **TF32),
    ],
    ids=["edvr", "3-d"],
)
def test_a_masked_layer_with_narrow_groups_fits(case, card):
    assert "sum_tiles" in assert_fits(case.function(None), case.types(), card)
