"""Imported layers give what their PyTorch modules give, with offsets far from zero."""

import importlib
import inspect
import types

import jax
import numpy as np
import pytest

import jaxdeform as jd
from tests.layers.test_linen_sampling import LEVELS
from tests.support.harness import assert_close, cases, check, normal, torch_oracle, wide

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from tests.support.torch_modules import (  # noqa: E402
    BiRefNet,
    DCNv3,
    DCNv4,
    Detectron2,
    Packed,
    Packed3d,
    Torchvision,
    randomised,
)


def imported(module, source, **fields):
    """Randomises `module`, and imports it from among other keys."""
    model = torch.nn.ModuleDict({"layer1": randomised(module), "layer10": torch.nn.Linear(1, 1)})
    return jd.convert.from_torch(model.state_dict(), source, "layer1", **fields)


def tensor(array):
    return torch.tensor(wide(array))


MMCV, DCNV2 = {"predictor": "conv_offset"}, {"predictor": "conv_offset_mask"}
CONVS = {
    "mmcv": (Packed(8, 6, 3, 2, 1, groups=2, offset_groups=4, **MMCV), "mmcv", {"strides": 2}),
    "mmcv v1": (
        Packed(8, 4, (3, 1), 1, (2, 0), 2, bias=False, modulated=False, **MMCV),
        "mmcv",
        {"kernel_dilation": 2},
    ),
    "basicsr": (
        Packed(8, 4, 3, offset_groups=2, guide=3, **MMCV),
        "mmcv",
        {"feature_group_count": 1, "padding": 0},
    ),
    "dcnv2": (Packed(8, 4, 3, 1, 1, offset_groups=2, **DCNV2), "dcnv2", {}),
    "torchvision": (
        Packed(8, 4, 3, 1, 1, predictor="shift"),
        "torchvision",
        {"rename": {"shift": "offset"}},
    ),
    "torchvision, two predictors": (
        Torchvision(8, 4, mask_scale=2.0),
        "torchvision",
        {"rename": {"conv": "", "shift": "offset", "gate": "mask"}, "mask_scale": 2.0},
    ),
    "birefnet": (BiRefNet(8, 4, 3), "birefnet", {}),
    "birefnet 1x1": (BiRefNet(8, 4, 1), "birefnet", {}),
}
BLOCKS = {
    "dcnv3": (DCNv3(8, 2, (3, 3), 3), "dcnv3", {}),
    "dcnv3, all options": (
        DCNv3(8, 4, (5, 5), 3, 2.0, True, True),
        "dcnv3",
        {"offset_scale": 2, "group": 4},
    ),
    "dcnv3, oblong": (DCNv3(8, 2, (3, 5), 5), "dcnv3", {"kernel_size": (3, 5)}),
    "dcnv4": (DCNv4(8, 2), "dcnv4", {}),
    "dcnv4, all options": (DCNv4(8, 4, 3, True, True), "dcnv4", {}),
    "dcnv4, bare": (DCNv4(8, 1, projects=False), "dcnv4", {}),
}


@cases(CONVS)
def test_convolutions(case):
    module, source, fields = case
    arrays = [normal(0, (2, 6, 8, 8))]
    if "feature_group_count" in fields:
        arrays.append(normal(1, (2, 6, 8, 3)))
    layer, variables = imported(module, source, **fields)
    want = module(*(tensor(a).permute(0, 3, 1, 2) for a in arrays)).permute(0, 2, 3, 1)
    assert_close(jax.jit(layer.apply)(variables, *arrays), want.detach().numpy(), 1e-5)
    assert layer.border == ("zeros" if source in ("birefnet", "torchvision") else "mmcv")


@pytest.mark.parametrize(("offset_groups", "modulated"), [(1, False), (2, True)])
def test_detectron2(offset_groups, modulated):
    module, x = randomised(Detectron2(8, 2, offset_groups, modulated)), normal(0, (2, 6, 8, 8))
    state_dict = module.state_dict(prefix="res3.0.")
    layer, variables = jd.convert.from_torch(state_dict, "detectron2", "res3.0.conv2", strides=2)
    want = module.convolve(tensor(x).movedim(-1, 1)).movedim(1, -1)
    assert_close(jax.jit(layer.apply)(variables, x), want.detach().numpy(), 1e-5)
    assert layer.border == "mmcv"


def test_a_kernel_in_three_dimensions():
    module, x = Packed3d(4, 2, (3, 1, 5)), normal(0, (2, 4, 5, 6, 4))
    layer, variables = imported(module, "mmcv")
    want = module(tensor(x).movedim(-1, 1)).movedim(1, -1)
    assert_close(jax.jit(layer.apply)(variables, x), want.detach().numpy(), 1e-5)


@cases(BLOCKS)
def test_blocks(case):
    module, source, fields = case
    layer, variables = imported(module, source, **fields)
    x = normal(0, (2, 5, 6, 8))
    got = jax.jit(lambda twin: twin(x))(jd.convert.to_nnx(layer, variables))
    assert_close(got, module(tensor(x)).detach().numpy(), 1e-5)
    assert layer.border == "mmcv"


def attention(model, name, *args, **config):
    models = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    sizes = {"d_model": 8, "num_feature_levels": 2, "decoder_n_levels": 2}
    config = {f"decoder_{key}": value for key, value in {"attention_heads": 2, **config}.items()}
    config = types.SimpleNamespace(**sizes, **config, disable_custom_kernels=True)
    return getattr(models, f"{name}MultiscaleDeformableAttention")(config, *args)


DETR, V2 = ("deformable_detr", "DeformableDetr", 2, 3), ("rt_detr_v2", "RTDetrV2")
DECODER = {"n_points": 3, "offset_scale": 0.5, "method": "default"}
ATTENTION = {
    "deformable detr, points": (DETR, {}, (2, 2), {"num_heads": 2, "num_levels": 2}),
    "deformable detr, boxes": (DETR, {}, (2, 4), {"num_heads": 2, "num_points": 3}),
    "rt-detrv2": (V2, DECODER, (1, 4), {"method": "default"}),
    "rt-detrv2, discrete": (V2, DECODER | {"method": "discrete"}, (1, 4), {"method": "discrete"}),
    "d-fine": (
        ("d_fine", "DFine"),
        DECODER | {"n_points": [4, 2], "offset_scale": 0.7},
        (1, 4),
        {"offset_scale": 0.7},
    ),
}


@cases(ATTENTION)
def test_transformers_attention(case):
    pytest.importorskip("transformers")
    arguments, config, reference, fields = case
    module = attention(*arguments, **config)
    layer, variables = imported(module, "transformers", **fields)
    query, value, mask = normal(0, (2, 5, 8)), normal(1, (2, 30, 8)), normal(2, (2, 30)) > -1
    mask = mask if layer.use_value_proj else None  # D-FINE's module fails on any mask
    reference = abs(normal(3, (2, 5, *reference), scale=0.5))
    want, _ = module(
        tensor(query),
        None if mask is None else torch.tensor(mask),
        encoder_hidden_states=tensor(value),
        reference_points=tensor(reference),
        spatial_shapes=torch.tensor(LEVELS),
        spatial_shapes_list=LEVELS,
    )
    got = jax.jit(lambda v: layer.apply(v, query, reference, value, LEVELS, mask))(variables)
    assert_close(got, want.detach().numpy(), 1e-5)


def test_tensors_may_be_bfloat16_parameters():
    module = BiRefNet(2, 2, 1).bfloat16()
    _, variables = jd.convert.from_torch(dict(module.named_parameters()), "birefnet")
    kernel = variables["params"]["kernel"]
    assert kernel.dtype == np.float32
    assert kernel[0, 0].T.tolist() == module.regular_conv.weight[..., 0, 0].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: weight.to(torch.int8), r"has dtype torch\.int8"),
        (lambda weight: weight.to(torch.complex64), r"has dtype torch\.complex64"),
        (lambda weight: weight.to("meta"), "cannot be read"),
        (lambda weight: weight.to_sparse(), "cannot be read"),
    ],
)
def test_a_tensor_that_holds_no_weights_is_named(change, message):
    state_dict = BiRefNet(2, 2, 1).state_dict()
    state_dict["offset_conv.weight"] = change(state_dict["offset_conv.weight"])
    with pytest.raises(ValueError, match=rf"^'offset_conv\.weight' {message}"):
        jd.convert.from_torch(state_dict, "birefnet")


@pytest.mark.parametrize(("ord", "epsilon"), [(2, 1e-24), (1, 1e-12)])
def test_the_epsilon_that_stands_for_torchs_eps(ord, epsilon):
    x = np.float32([[3e-7, 4e-7], [0, 0], [3, 4]])
    want = torch.nn.functional.normalize(tensor(x), p=ord, dim=-1).numpy()
    assert_close(jd.linen.Normalize(ord, epsilon=epsilon).apply({}, x), want, 1e-5)


def test_deform_conv2d_has_torchvisions_signature():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (jd.convert.deform_conv2d, torchvision.ops.deform_conv2d)
    )
    assert ours[: len(theirs)] == theirs


def test_deform_conv2d():
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": 2}
    shapes = {"input": (2, 6, 7, 5), "weight": (4, 3, 3, 2), "bias": (4,)}
    shapes |= {"offset": (2, 36, 3, 7), "mask": (2, 18, 3, 7)}
    arrays = {name: normal(seed, shapes[name]) for seed, name in enumerate(shapes)}
    oracle = torch_oracle(lambda **tensors: torchvision.ops.deform_conv2d(**tensors, **options))
    check(lambda **arrays: jd.convert.deform_conv2d(**arrays, **options), oracle, arrays)
