"""What `from_torch` reads off a checkpoint's shapes, and what it refuses. No torch is needed."""

import re

import jax
import numpy as np
import pytest

import jaxdeform as jd
from tests.support.harness import bf16, cases


def module(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def projections(*names, width=16):
    return {key: shape for name in names for key, shape in module(name, width, width).items()}


def attention(samples, width=16):
    return module("sampling_offsets", 2 * samples, width) | module(
        "attention_weights", samples, width
    )


def dcnv3(width, samples):
    shapes = module("dw_conv.0", width, 1, 3, 3) | module("dw_conv.1.1", width)
    shapes |= module("offset", 2 * samples, width) | module("mask", samples, width)
    return shapes | projections("input_proj", "output_proj", width=width)


CHECKPOINTS = {
    "mmcv": {"weight": (4, 16, 3, 3), **module("conv_offset", 27, 16, 3, 3)},
    "dcnv2": {"weight": (4, 16, 3, 3), **module("conv_offset_mask", 27, 16, 3, 3)},
    "birefnet": {
        "regular_conv.weight": (4, 16, 3, 3),
        **module("offset_conv", 18, 16, 3, 3),
        **module("modulator_conv", 9, 16, 3, 3),
    },
    "dcnv3": dcnv3(16, 18),
    "dcnv4": module("offset_mask", 56, 16) | projections("value_proj", "output_proj"),
    "transformers": attention(24) | projections("value_proj", "output_proj"),
}
FIELDS = {"transformers": {"num_heads": 2, "num_levels": 3}}
sources = pytest.mark.parametrize("source", CHECKPOINTS)


def load(source, shapes, arrays=(), **fields):
    arrays = {key: np.ones(shape) for key, shape in shapes.items()} | dict(arrays)
    state_dict = {f"net.0.{key}": array for key, array in arrays.items()}
    return jd.convert.from_torch(state_dict | {"net.01.weight": 0}, source, "net.0.", **fields)


@sources
def test_a_missing_key_is_named(source):
    for key in CHECKPOINTS[source].keys() - ({"output_proj.bias"} if source == "dcnv4" else set()):
        shapes = {other: shape for other, shape in CHECKPOINTS[source].items() if other != key}
        with pytest.raises(ValueError, match=re.escape(f"'net.0.{key}' is missing")):
            load(source, shapes, **FIELDS.get(source, {}))


@sources
def test_a_leftover_key_is_named(source):
    with pytest.raises(ValueError, match=r"no place for 'net\.0\.bn\.weight'"):
        load(source, CHECKPOINTS[source] | {"bn.weight": (4,)}, **FIELDS.get(source, {}))


@sources
def test_a_misshapen_key_is_named(source):
    for key, shape in CHECKPOINTS[source].items():
        wrong = [(*shape, 1)] + [(shape[0] + 1,)] * key.endswith("bias")
        for shape in wrong:
            with pytest.raises(ValueError, match=re.escape(f"'net.0.{key}' has shape {shape}")):
                load(source, CHECKPOINTS[source] | {key: shape}, **FIELDS.get(source, {}))


@sources
def test_weights_take_the_layers_param_dtype(source):
    _, variables = load(source, CHECKPOINTS[source], param_dtype=bf16, **FIELDS.get(source, {}))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {bf16}


EITHER = {"weight": (6, 6, 3, 3), **module("conv_offset", 54, 6, 3, 3)}
PUBLISHED = {
    "resnext": (
        "mmcv",
        {"weight": (512, 16, 3, 3), **module("conv_offset", 18, 512, 3, 3)},
        {"feature_group_count": 32, "modulated": False, "use_bias": False, "padding": (1, 1)},
    ),
    "edvr": (
        "mmcv",
        {"weight": (64, 64, 3, 3), "bias": (64,), **module("conv_offset", 216, 64, 3, 3)},
        {"offset_groups": 8, "modulated": True, "use_bias": True},
    ),
    "internimage-t": ("dcnv3", dcnv3(128, 8 * 9), {"group": 8, "kernel_size": (3, 3)}),
    "internimage-b": ("dcnv3", dcnv3(896, 56 * 9), {"group": 56, "remove_center": False}),
    "internimage-xl": ("dcnv3", dcnv3(384, 24 * 9), {"group": 24}),
    "flashinternimage-s": ("dcnv4", module("offset_mask", 136, 80), {"group": 5}),
}


@cases(PUBLISHED)
def test_shapes_give_the_fields(case):
    source, shapes, fields = case
    layer, _ = load(source, shapes)
    assert {name: getattr(layer, name) for name in fields} == fields


@pytest.mark.parametrize("dtype", ["float32", bf16])
def test_stored_scales_give_heads_levels_and_points(dtype):
    scales = {
        "num_points_scale": (1 / np.repeat([3, 6, 3], [3, 6, 3])).astype(jax.numpy.dtype(dtype))
    }
    layer, _ = load("transformers", attention(96, 256), scales)
    assert (layer.num_heads, layer.num_levels, layer.num_points) == (8, 3, (3, 6, 3))
    with pytest.raises(ValueError, match=r"does not fit a layer with .* num_points=4"):
        load("transformers", attention(96, 256), scales, num_points=4)


def test_a_field_settles_what_shapes_leave_open():
    with pytest.raises(ValueError, match="leaves offset_groups and modulated open"):
        load("mmcv", EITHER)
    assert load("mmcv", EITHER, modulated=False)[0].offset_groups == 3
    assert load("mmcv", EITHER, offset_groups=2)[0].modulated


@pytest.mark.parametrize(
    ("source", "change", "fields", "message"),
    [
        ("detectron", {}, {}, "source must be one of 'mmcv'"),
        ("mmcv", module("conv_offset", 20, 16, 3, 3), {}, r"conv_offset\.weight.* does not fit"),
        ("mmcv", module("conv_offset", 27, 16, 1, 1), {}, r"the layer needs \(27, 16, 3, 3\)"),
        ("mmcv", module("conv_offset", 27, 24, 3, 3), {}, "pass feature_group_count"),
        ("mmcv", {}, {"use_bias": True}, r"'net\.0\.bias' is missing"),
        ("mmcv", {}, {"features": 8}, r"'net\.0\.weight' has shape \(4, 16, 3, 3\)"),
        ("mmcv", {}, {"offset_groups": 2}, "does not fit a layer with offset_groups=2"),
        ("mmcv", {}, {"modulated": "False"}, "modulated must be True or False"),
        ("dcnv3", {}, {"remove_center": "no"}, "remove_center must be True or False"),
        ("dcnv2", {}, {"kernel_dilation": 2}, "never dilated"),
        ("birefnet", {}, {"modulated": False}, r"no place for 'net\.0\.modulator_conv\.bias'"),
        ("dcnv3", {}, {"kernel_size": 3}, r"Write \(3, 3\)"),
        ("dcnv4", module("offset_mask", 54, 16), {}, r"offset_mask\.weight.* does not fit"),
        ("transformers", {}, {}, "leaves num_heads and num_levels and num_points open"),
        ("transformers", {"n_points_scale": (0,)}, {}, "n_points_scale' has shape"),
    ],
)
def test_errors(source, change, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load(source, CHECKPOINTS.get(source, {}) | change, **fields)


def test_a_kernel_in_one_dimension():
    layer, variables = load("mmcv", {"weight": (4, 3, 5), **module("conv_offset", 10, 3, 5)})
    assert (layer.padding, layer.modulated) == ((2,), True)
    assert variables["params"]["kernel"].shape == (5, 3, 4)


def test_detectron2s_sibling_is_named():
    with pytest.raises(ValueError, match=r"'net\.0_offset\.weight' is missing"):
        load("detectron2", {"weight": (4, 16, 3, 3)})


def test_a_given_mask_scale_leaves_the_kernel_alone():
    layer, variables = load("mmcv", CHECKPOINTS["mmcv"], mask_scale=2.0)
    assert layer.mask_scale == 2 and (variables["params"]["kernel"] == 1).all()


def test_a_wrong_prefix_shows_the_keys():
    with pytest.raises(ValueError, match=r"No key .* starts with 'neck\.'\. It has 'state_dict'"):
        jd.convert.from_torch({"state_dict": {}}, "mmcv", "neck")


def mmcv(prefix=""):
    return {prefix + key: np.ones(shape) for key, shape in CHECKPOINTS["mmcv"].items()}


@pytest.mark.parametrize(
    ("stored", "given", "hint"),
    [
        ("module.neck.", "neck", "module.neck"),
        ("module.", "", "module"),
        ("_orig_mod.module.neck.0.", "neck.0", "_orig_mod.module.neck.0"),
        ("neck.module.", "neck", "neck.module"),
        ("neck.", "module.neck", "neck"),
    ],
)
def test_a_wrappers_prefix_is_suggested(stored, given, hint):
    with pytest.raises(ValueError, match=re.escape(f"Try prefix={hint!r}: DataParallel")):
        jd.convert.from_torch(mmcv(stored), "mmcv", given)
    assert jd.convert.from_torch(mmcv(stored), "mmcv", hint)[0].features == 4


def test_a_right_prefix_gets_no_suggestion():
    with pytest.raises(ValueError, match=r"Are source and prefix right\? Under the prefix"):
        jd.convert.from_torch(mmcv("module."), "dcnv3", "module")


def test_a_key_that_is_no_string():
    assert jd.convert.from_torch({0: 1, None: 2} | mmcv("a."), "mmcv", "a")[0].features == 4
    with pytest.raises(ValueError, match="no place for 0, 'bn'"):
        jd.convert.from_torch({0: 1, "bn": 2} | mmcv(), "mmcv")
    with pytest.raises(TypeError, match="prefix must be a string"):
        jd.convert.from_torch(mmcv("3."), "mmcv", 3)


@sources
def test_quantised_weights_are_refused(source):
    for key, shape in CHECKPOINTS[source].items():
        with pytest.raises(ValueError, match=re.escape(f"'net.0.{key}' has dtype int8")):
            arrays = {key: np.ones(shape, np.int8)}
            load(source, CHECKPOINTS[source], arrays, **FIELDS.get(source, {}))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool", "complex64", "U1", "V2", "object"])
def test_a_dtype_that_holds_no_weights_is_named(dtype, tmp_path):
    state_dict = mmcv() | {"conv_offset.bias": np.zeros(27, dtype)}
    np.savez(tmp_path / "weights.npz", **state_dict)
    with np.load(tmp_path / "weights.npz") as file:
        for mapping in (state_dict, file):
            with pytest.raises(
                ValueError, match=r"^'conv_offset\.bias' (has dtype|cannot be read)"
            ):
                jd.convert.from_torch(mapping, "mmcv")


def test_a_lazy_file_is_read_only_under_the_prefix_and_once(tmp_path):
    class Counted(np.lib.npyio.NpzFile):
        def __getitem__(self, key):
            read.append(key)
            return super().__getitem__(key)

    read = []
    np.savez(tmp_path / "weights.npz", **mmcv("a."), **mmcv("b."))
    with Counted(tmp_path / "weights.npz") as file:
        jd.convert.from_torch(file, "mmcv", "b")
    assert sorted(read) == sorted(mmcv("b."))


def test_deform_conv2d_errors():
    x, weight = np.ones((1, 2, 5, 5)), np.ones((3, 2, 3, 3))
    with pytest.raises(ValueError, match="input must have four axes"):
        jd.convert.deform_conv2d(x[0], np.ones((1, 18, 3, 3)), weight)
    with pytest.raises(ValueError, match=r"(?s)offset has 20 channels.*takes channels first"):
        jd.convert.deform_conv2d(x, np.ones((1, 20, 3, 3)), weight)
