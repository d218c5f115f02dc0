"""What `load` and `load_linen` both refuse, and whether the advice in their errors works."""

import ast
import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from jaxdeform.convert import from_torch, load, load_linen
from tests.convert.test_convert import CHECKPOINTS, module
from tests.convert.test_load import Holder, abstract, entries, linear, random_checkpoint


def in_nnx(name, features, state_dict, options, **fields):
    layer = abstract(getattr(jd.nnx, name, None) or getattr(nnx, name), 16, *features, **fields)
    return load(Holder(net=layer), state_dict, **options)


def in_linen(name, features, state_dict, options, **fields):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = getattr(jd.linen, name, None) or getattr(nn, name)
            return layer(*features, **fields, name="net")(x)

    x = np.ones((1, 6, 6, 16), np.float32)
    return load_linen(lambda: Model().init(jax.random.key(0), x), state_dict, **options)[1]


both = pytest.mark.parametrize("loaded", [in_nnx, in_linen])


def ones(shapes):
    return {f"net.{key}": np.ones(shape) for key, shape in shapes.items()}


def error_of(function, *args, **options):
    with pytest.raises(ValueError) as error:
        function(*args, **options)
    return str(error.value)


def advised_rename(message):
    return ast.literal_eval(re.search(r"rename=(\{.*?\})", message)[1])


@both
@pytest.mark.parametrize(
    ("name", "features", "shapes"),
    [
        ("Conv", [4], {"weight": (4, 16, 3, 3), "bias": (4,)}),
        ("ConvTranspose", [4], {"weight": (16, 4, 3, 3), "bias": (4,)}),
        ("DepthwiseConv", [], {"weight": (16, 1, 3, 3), "bias": (16,)}),
        ("DeformConv", [4], CHECKPOINTS["mmcv"] | {"bias": (4,)}),
        ("DCNv4", [16], CHECKPOINTS["dcnv4"] | module("offset_mask", 112, 16)),
    ],
)
def test_same_at_a_stride_is_refused(loaded, name, features, shapes):
    arguments, fields = (name, features, ones(shapes)), {"kernel_size": (3, 3), "strides": (1, 2)}
    message = error_of(loaded, *arguments, {"strict": False}, **fields)
    assert re.search(r"padding of 'net' is \"SAME\".* allow_same_padding=True", message)
    assert not any(loaded(*arguments, {"allow_same_padding": True}, **fields))
    assert not any(loaded(*arguments, {}, **fields, padding=1))


def test_same_is_taken_where_it_pads_nothing_or_is_not_loaded():
    shortcut, head = (nnx.Conv(2, 1, size, 2, rngs=nnx.Rngs(0)) for size in (1, 3))
    state_dict = {"shortcut.weight": np.ones((1, 2, 1)), "shortcut.bias": np.ones(1)}
    found = load(Holder(shortcut=shortcut, head=head), state_dict, strict=False)
    assert found.missing == ["head.bias", "head.weight"]


@both
def test_the_mask_of_a_renamed_predictor_is_not_guessed(loaded):
    arguments = "DeformConv", [4], random_checkpoint("mmcv")
    options = {"rename": {"conv_offset": "offset"}}
    fields = {"kernel_size": (3, 3), "use_bias": False}
    message = error_of(loaded, *arguments, options, **fields)
    assert "keys of 'net' do not tell the original's mask. Pass mask_scale=1.0" in message
    assert not any(loaded(*arguments, options | {"mask_scale": 2.0}, **fields))


@pytest.mark.parametrize(
    ("stored", "held"), [("net.body.", ""), ("", "backbone."), ("model.", "backbone.model.")]
)
def test_a_wrong_prefix_is_named_first_and_few_keys_follow(stored, held):
    model = Holder(**{f"{held}layer.{n}": Holder(scale=nnx.Param(0.0)) for n in range(200)})
    state_dict = {f"{stored}layer.{n}.scale": 1.0 for n in range(200)}
    lines = error_of(load, model, state_dict).splitlines()
    assert lines[1].startswith("200 keys would fit under another prefix")
    assert lines[2:4] == [
        "Missing (200):",
        f"  '{held}layer.0.scale'; nearest: '{stored}layer.0.scale'",
    ]
    assert len(lines) == 22 and lines[-1] == "  and 192 more"
    assert not any(load(model, state_dict, rename=advised_rename(lines[1])))


def test_a_prefix_that_would_break_other_keys_is_not_advised():
    model = Holder(a=linear(), b=linear(), body=Holder(c=linear()))
    assert "prefix" not in error_of(load, model, entries("a", "b", "c"))


def test_few_unreadable_keys_are_shown():
    model = Holder(layer=[nnx.Param(0.0) for _ in range(30)])
    lines = error_of(load, model, {f"layer.{n}": 1 for n in range(30)}).splitlines()
    assert len(lines) == 10 and lines[-1] == "and 22 more"


@pytest.mark.parametrize("fused", ["attn.qkv.", "attn.in_proj_"])
def test_fused_projections_are_pointed_out(fused):
    model = Holder(attn=Holder(v_proj=linear(), k_proj=linear(), q_proj=linear()))
    state_dict = {f"{fused}weight": np.ones((3, 2)), f"{fused}bias": np.arange(3.0)}
    load(model, state_dict, rename=advised_rename(error_of(load, model, state_dict)))
    assert [getattr(model.attn, f"{n}_proj").bias[...].item() for n in "qkv"] == [0, 1, 2]


MISNAMED = {
    "torchvision": ("mmcv", "conv_offset", "offset_conv"),
    "dcnv2": ("dcnv2", "conv_offset_mask", "conv_offset_masks"),
    "birefnet": ("birefnet", "regular_conv", "regular"),
}


def misnamed(nearest):
    source, old, new = MISNAMED[nearest]
    return {key.replace(old, new): value for key, value in random_checkpoint(source).items()}


@both
@pytest.mark.parametrize("nearest", MISNAMED)
def test_the_nearest_source_is_named_with_a_rename_that_works(loaded, nearest):
    arguments = "DeformConv", [4], misnamed(nearest)
    fields = {"kernel_size": (3, 3), "use_bias": False, "mask_scale": 1.0}
    message = error_of(loaded, *arguments, {}, **fields)
    assert f"'net' do not fit a DeformConv. The nearest source is {nearest!r}" in message
    assert not any(loaded(*arguments, {"rename": advised_rename(message)}, **fields))


@pytest.mark.parametrize(
    ("layer", "shapes", "options", "message"),
    [
        ((jd.nnx.DCNv3, 16, 16), CHECKPOINTS["dcnv4"], {}, "'dcnv4'.* has to be a DCNv4"),
        ((jd.nnx.DCNv4, 16, 16), module("offset_mask", 112, 16), {}, "without_pointwise=True"),
        (
            (jd.nnx.DeformAttention, 16, 16, 2, 3),
            module("sampling_offsets", 48, 16) | module("attention_weights", 24, 16),
            {},
            "'transformers'.* no value_proj or output_proj.* use_value_proj=False",
        ),
        (
            (jd.nnx.DeformConv, 16, 4, (3, 3)),
            CHECKPOINTS["mmcv"],
            {"source": "dcnv2"},
            "Pass source='mmcv'",
        ),
    ],
)
def test_a_layer_or_a_source_that_is_not_the_originals(layer, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        load(Holder(net=abstract(*layer)), ones(shapes), **options)


@pytest.mark.parametrize("source", CHECKPOINTS)
def test_from_torch_names_the_source_that_fits(source):
    for wrong in {"mmcv", "dcnv3", "torchvision"} - {source}:
        assert f"Pass source={source!r}." in error_of(
            from_torch, random_checkpoint(source), wrong, "net"
        )
