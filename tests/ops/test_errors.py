"""Bad input is refused while tracing, with a message that names the cause."""

import inspect
import re

import jax
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES, Example


def z(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def refused(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        function(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"offset": z(2, 8, 9, 20)},
            "offset has 20 channels, but a 3x3 kernel needs a multiple of 18",
        ),
        ({"offset": z(2, 8, 9, 0)}, "offset has 0 channels"),
        ({"offset": z(2, 8, 9, 72)}, "offset holds 4 groups, which do not divide x's 6 channels"),
        ({"offset": z(1, 8, 9, 18)}, "offset must have shape (2, 8, 9) and then channels"),
        ({"offset": z(2, 18, 8, 9)}, "Is it channels-first?"),
        ({"offset": z(2, 8, 9, 18, dtype=int)}, "offset must be a floating-point array"),
        ({"x": z(2, 6, 8, 9), "offset": z(2, 18, 8, 9)}, "Is it channels-first?"),
        ({"x": z(8, 6)}, "x must end in 2 spatial axes and a channel axis"),
        ({"x": z(2, 0, 9, 6)}, "none of them empty"),
        ({"x": z(2, 8, 9, 6, dtype="complex64")}, "its dtype is complex64"),
        ({"kernel": z(3, 3, 4, 4)}, "That must divide x's 6 channels"),
        ({"kernel": z(3, 3, 2, 4)}, "must divide its 4 features"),
        ({"kernel": z(4, 6, 5, 5)}, "Is the kernel in torch's order"),
        ({"kernel": z(4, 6, 3, 3)}, "Pass kernel.transpose(2, 3, 1, 0)"),
        ({"kernel": z(8, 6, 3, 2), "offset": z(2, 8, 9, 12)}, "Is the kernel in torch's order"),
        ({"kernel": z(6, 4)}, "kernel must be (*window, input channels, features)"),
        ({"mask": z(2, 8, 9, 18)}, "mask must have shape (2, 8, 9, 9)"),
        ({"bias": z(6)}, "bias must have shape (4,)"),
        ({"strides": 2}, "offset must have shape (2, 4, 5)"),
        ({"strides": 0}, "strides must be a positive int for each of 2 spatial axes"),
        ({"strides": 1.5}, "strides must be a positive int"),
        ({"kernel_dilation": (1, 1, 1)}, "kernel_dilation must be a positive int for each of 2"),
        ({"padding": "CAUSAL"}, "padding must be"),
        ({"padding": "ab"}, "padding must be"),
        ({"padding": [(1, 1)]}, "padding must be"),
        ({"padding": None}, "padding must be"),
        ({"padding": "VALID", "kernel_dilation": 4}, "The window spans (9, 9) pixels"),
        ({"strides": 2**30}, "an axis 536,870,912 pixels"),
        ({"border": "reflect"}, "border must be one of 'zeros', 'mmcv', 'caffe', not 'reflect'"),
        ({"implementation": "cuda"}, "implementation must be one of None, 'pallas', 'xla'"),
    ],
)
def test_deform_conv(change, message):
    good = {"x": z(2, 8, 9, 6), "offset": z(2, 8, 9, 18), "kernel": z(3, 3, 6, 4)}
    refused(jd.deform_conv, good | change, message)


@pytest.mark.parametrize(
    ("size", "message"),
    [(3, "Write (3, 3) for 2-D"), ((), "1, 2 or 3 sizes"), ((3, 0), "must be a positive int")],
)
def test_deform_im2col(size, message):
    refused(
        jd.deform_im2col, {"x": z(8, 9, 6), "offset": z(8, 9, 18), "kernel_size": size}, message
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": z(3, 3, 6, 6)}, "kernel must be (*window, 1, a multiple of x's 6 channels)"),
        ({"kernel": z(3, 3, 1, 8)}, "Is it channels-first?"),
        ({"kernel": z(6, 1, 3, 3)}, "Is the kernel in torch's order"),
        ({"padding": 2**27}, "more than 2**56 elements"),
        ({"bias": z(1)}, "bias must have shape (6,)"),
        ({"activation": "gelu"}, "activation must be one of None, 'silu', 'relu', not 'gelu'."),
        ({"activation": jax.nn.silu}, "activation must be one of None, 'silu', 'relu', not "),
        ({"x": z(8, 9, 6, dtype=int)}, "x must be a floating-point array"),
    ],
)
def test_depthwise_conv(change, message):
    refused(jd.depthwise_conv, {"x": z(8, 9, 6), "kernel": z(3, 3, 1, 6)} | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ord": 3}, "ord must be one of 1, 2, not 3"),
        ({"axis": 2}, "axis must name distinct axes of x (2, 3)"),
        ({"axis": (1, -1)}, "axis must name distinct axes"),
        ({"axis": ()}, "axis must name distinct axes"),
        ({"epsilon": -1}, "epsilon must not be negative"),
        ({"x": z(2, dtype=int)}, "x must be a floating-point array"),
    ],
)
def test_normalize(change, message):
    refused(jd.normalize, {"x": z(2, 3)} | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "Give either factor or size"),
        ({"factor": 2, "size": (4, 4)}, "Give either factor or size"),
        ({"factor": 10**10}, "axes must be shorter than 2**31"),
        ({"factor": 2**29}, "more than 2**56 elements"),
        ({"factor": 1.5}, "factor must be a positive int"),
        ({"size": 4}, "Write (4, 4) for 2-D"),
        ({"factor": (2, 2, 2)}, "x must end in 3 spatial axes"),
    ],
)
def test_upsample_nearest(change, message):
    refused(jd.upsample_nearest, {"x": z(2, 2, 3)} | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block": 2}, "Write (2, 2) for 2-D"),
        ({"block": (5, 5), "ceil_mode": False}, "The window spans (5, 5) pixels"),
        ({"block": (2000, 2000)}, "A window may have 1,048,576 taps"),
        ({"padding": "CIRCULAR"}, "is for convolutions"),
        ({"padding": 2**27}, "more than 2**56 elements"),
        ({"order": "row"}, "order must be one of 'channel', 'tap'"),
    ],
)
def test_block_expand(change, message):
    refused(jd.block_expand, {"x": z(4, 4, 3), "block": (2, 2)} | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": (5, 4)}, "blocks must end in the (4, 3) windows"),
        ({"blocks": z(3, 3, 6)}, "a multiple of their 4 taps"),
        ({"size": (4,)}, "size and block must have the same length"),
        ({"blocks": z(3, 3, 8, dtype=bool)}, "their dtype is bool"),
    ],
)
def test_block_shrink(change, message):
    refused(
        jd.block_shrink, {"blocks": z(3, 3, 8), "size": (4, 4), "block": (2, 2)} | change, message
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"remove_center": True}, "3x3 kernel without its centre needs a multiple of 16"),
        ({"remove_center": True, "kernel_size": (2, 3)}, "remove_center needs odd sizes"),
        ({"offset": None}, "offset must be a floating-point array, but it is None"),
        ({"offset_scale": None}, "offset_scale must be a number"),
        ({"offset_scale": "2"}, "offset_scale must be a number"),
        ({"offset_scale": 2j}, "offset_scale must be a number"),
        ({"offset_scale": np.inf}, "offset_scale must be finite"),
        ({"padding": 30_000}, "An output must have fewer than 2**31 pixels"),
        ({"weights": z(4, 4, 18)}, "weights must have shape (4, 4, 9)"),
    ],
)
def test_deform_aggregate(change, message):
    good = {"x": z(4, 4, 6), "offset": z(4, 4, 18), "weights": z(4, 4, 9)}
    refused(jd.deform_aggregate, good | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"level_shapes": [(2, 3), (2, 2)]}, "value must be (..., 10, heads, depth)"),
        ({"level_shapes": (2, 3)}, "level_shapes must be (height, width) pairs"),
        ({"level_shapes": [(2, 3), (1, 2.0)]}, "level_shapes must be (height, width) pairs"),
        ({"locations": z(5, 3, 2, 4, 2)}, "locations must have shape (queries, 2, 2, 4, 2)"),
        ({"points": (4, 4)}, "locations must have shape (queries, 2, 8, 2)"),
        ({"points": (4, 0)}, "points must be a positive int for each of 2 levels"),
        ({"weights": z(5, 2, 8)}, "weights must have shape (5, 2, 2, 4)"),
        ({"method": "nearest"}, "method must be one of 'bilinear', 'discrete'"),
    ],
)
def test_deform_attention(change, message):
    good = {"value": z(8, 2, 4), "locations": z(5, 2, 2, 4, 2), "weights": z(5, 2, 2, 4)}
    refused(jd.deform_attention, good | {"level_shapes": [(2, 3), (1, 2)]} | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": z(2, 2, 5, 5)}, "grid must end in an axis of 2 or 3"),
        ({"grid": z(2, 2, 5, 6)}, "Is it channels-first?"),
        ({"grid": z(3, 5, 5, 2)}, "grid must have x's batch axes (2,)"),
        ({"mode": "area"}, "mode must be one of 'bilinear', 'nearest'"),
        ({"padding_mode": "mirror"}, "padding_mode must be one of 'zeros', 'border', 'reflection'"),
    ],
)
def test_grid_sample(change, message):
    refused(jd.grid_sample, {"x": z(2, 4, 4, 3), "grid": z(2, 5, 5, 2)} | change, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("DeformConv", {"features": 0}, "features must be a positive int, but it is 0"),
        ("DeformConv", {"mask_scale": None}, "mask_scale must be a number"),
        ("DeformConv", {"mask_scale": 0}, "mask_scale must be above zero"),
        ("DeformConv", {"max_offset": -1}, "max_offset must be above zero"),
        ("DCNv3", {"features": 4.0}, "features must be a positive int, but it is 4.0"),
        ("DeformAttention", {"num_levels": 0}, "num_levels must be a positive int"),
        ("DeformAttention", {"offset_scale": None}, "offset_scale must be a number"),
    ],
)
def test_the_fields_of_a_layer(name, change, message):
    fields, inputs = {"features": 8, "kernel_size": (3, 3)}, [z(5, 5, 8)]
    if name == "DeformAttention":
        fields, inputs = {"features": 8}, [z(3, 8), z(3, 1, 2), z(4, 8), [(1, 1)] * 4]
    fields |= change
    refused(lambda: getattr(jd.linen, name)(**fields).init(jax.random.key(0), *inputs), {}, message)
    fields |= {"in_features": 8, "out_features": fields.pop("features"), "rngs": nnx.Rngs(0)}
    refused(getattr(jd.nnx, name), fields, message)


@pytest.mark.parametrize(
    ("name", "arguments", "change", "field"),
    [
        ("DeformConv", (0, 4, (3, 3)), {}, "in_features"),
        ("DeformConv", (4, 4, (3, 3)), {"guide_features": 0}, "guide_features"),
        ("DCNv4", (4, -4), {}, "out_features"),
        ("DeformAttention", (8, 8), {"value_features": 8.0}, "value_features"),
        ("DepthwiseConv", (4.5, (3, 3)), {}, "in_features"),
    ],
)
def test_the_channel_counts_of_an_nnx_layer(name, arguments, change, field):
    with pytest.raises(ValueError, match=f"^{field} must be a positive int"):
        getattr(jd.nnx, name)(*arguments, **change, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": z(7, 5)}, "go to jaxdeform.convert.roi_align"),
        ({"boxes": z(4)}, "boxes must be (..., R, 4)"),
        ({"boxes": z(7, 4)}, "boxes must have x's batch axes (2,)"),
        ({"boxes": z(2, 7, 4, dtype=bool)}, "boxes must be a floating-point array"),
        ({"boxes": [z(7, 4), z(6, 4)]}, "Pad the shorter lists with zeros"),
        ({"x": z(2, 8, 9, 6, dtype="complex64")}, "its dtype is complex64"),
        ({"boxes": [[[0, 0, 1, 1]] * 2, [[0, 0, 1, 1]]]}, "Pad the shorter lists with zeros"),
        ({"boxes": None}, "boxes must be an array"),
        ({"levels": [None, 0]}, "levels must be an array of ints"),
        ({"x": []}, "x must be one or more maps"),
        ({"x": {"p2": z(2, 8, 9, 6)}}, "Pass list(x.values())"),
        ({"x": [z(2, 8, 9, 6), z(2, 4, 5, 6, dtype="float16")]}, "channels and dtype"),
        ({"x": [z(2, 6, 8, 9), z(2, 6, 4, 5)]}, "Is it channels-first?"),
        ({"x": [z(2, 8, 9, 6)] * 2}, "a number for each of x's 2 maps"),
        ({"x": [z(2, 8, 9, 6)] * 2, "spatial_scale": (1, 0.9)}, "Pass levels"),
        ({"spatial_scale": 0}, "spatial_scale must be above zero"),
        ({"output_size": None}, "output_size must be a positive int"),
        ({"output_size": (2, 0)}, "output_size must be a positive int"),
        ({"output_size": 2**13}, "can have 250,000,000 bins"),
        ({"sampling_ratio": -1}, "None for adaptive"),
        ({"sampling_ratio": 6000}, "2,000,000,000 samples at most"),
        ({"aligned": "no"}, "aligned must be True or False"),
        ({"offset": z(2, 7, 2, 3, 3)}, "Is it channels-first?"),
        ({"offset": z(2, 7, 3, 3)}, "offset must have shape (2, 7, 3, 3, 2)"),
        ({"offset_scale": np.nan}, "offset_scale must be finite"),
        ({"levels": z(2, 7)}, "levels must be an array of ints"),
        ({"levels": z(7, dtype=int)}, "levels must have shape (2, 7)"),
        ({"levels": z(2, 7, dtype=int) + 2**32}, "from 0 to 0, but one is 4294967296"),
        ({"levels": z(2, 7, dtype=int) - 1}, "but one is -1"),
    ],
)
def test_roi_align(change, message):
    arguments = {"x": z(2, 8, 9, 6), "boxes": z(2, 7, 4), "output_size": 3}
    refused(jd.roi_align, arguments | change, message)


def test_an_image_too_large_to_index():
    x = jax.ShapeDtypeStruct((46_340, 46_340, 1), "float32")
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 pixels"):
        jax.eval_shape(jd.grid_sample, x, z(4, 4, 2))


FLAGS = [
    (example, name)
    for example in [*EXAMPLES, Example(jd.affine_grid, {"theta": (2, 3)}, {"size": (2, 2)})]
    for name, parameter in inspect.signature(example.op).parameters.items()
    if isinstance(parameter.default, bool)
]


@pytest.mark.parametrize(("example", "flag"), FLAGS, ids=[flag for _, flag in FLAGS])
def test_a_string_is_no_flag(example, flag):
    arguments = example.arrays((2,)) | example.options | {flag: "False"}
    refused(example.op, arguments, f"{flag} must be True or False")


KEEP_LABELS = {
    "upsample_nearest": lambda x: jd.upsample_nearest(x, 1),
    "block_expand": lambda x: jd.block_expand(x, (1, 1)),
    "grid_sample": lambda x: jd.grid_sample(x, z(1, 1, 2), mode="nearest"),
    "warp": lambda x: jd.warp(x, z(1, 1, 2), mode="nearest"),
}


@pytest.mark.parametrize("function", KEEP_LABELS.values(), ids=KEEP_LABELS)
def test_a_label_comes_back_whole_or_is_refused(function):
    for label in np.int64(-(2**31)), np.uint64(2**32 - 1):
        assert function(np.full((1, 1, 1), label)).item() == label
    for label in np.int64(2**32 + 5), np.int64(-(2**31) - 1), np.uint64(2**32):
        refused(function, {"x": np.full((1, 1, 1), label)}, f"holds {label}, which does not fit")
        with jax.enable_x64(True):
            assert function(np.full((1, 1, 1), label)).item() == label
