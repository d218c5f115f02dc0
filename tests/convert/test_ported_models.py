"""What `convert.load` fills gives what its PyTorch original gives, on random weights."""

import inspect
import pathlib
import re
import warnings

import jax
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from tests.convert.test_load import Holder, abstract
from tests.layers.test_linen_sampling import LEVELS
from tests.layers.test_training import guides_alignment
from tests.support.harness import assert_close, cases, normal, wide

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from torch import nn  # noqa: E402

from tests.support import torch_modules as originals  # noqa: E402


def call(model, *arrays):
    with jax.numpy_rank_promotion("allow"):
        return nnx.jit(lambda model, *arrays: model(*arrays))(model, *arrays)


def in_torch(original, *arrays):
    """Takes and gives channels last."""
    with torch.no_grad():
        tensors = (torch.tensor(wide(array)).movedim(-1, 1) for array in arrays)
        return original(*tensors).movedim(1, -1).numpy()


def loaded(model, original, **options):
    jd.convert.load(model, originals.randomised(original).state_dict(), **options)
    model.eval()
    return model


# torch pads a transposed convolution by dilation * (size - 1) - padding, then adds output_padding.
UP = nn.ConvTranspose2d(4, 4, (3, 2), 2, (1, 0), output_padding=(1, 0))
UP_FIELDS = {"kernel_size": (3, 2), "strides": 2, "padding": ((1, 2), (1, 1))}
LAYERS = {
    "1-D": (nn.Conv1d(4, 6, 3, padding=1), 1, nnx.Conv, (4, 6, 3), {}),
    "grouped": (
        nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2, bias=False),
        2,
        nnx.Conv,
        (4, 6, (3, 2), 2),
        {"padding": 1, "feature_group_count": 2, "use_bias": False},
    ),
    "3-D": (nn.Conv3d(4, 4, 3), 3, nnx.Conv, (4, 4, (3, 3, 3)), {"padding": 0}),
    "transposed": (UP, 2, nnx.ConvTranspose, (4, 4), UP_FIELDS),
    "transpose_kernel": (UP, 2, nnx.ConvTranspose, (4, 4), UP_FIELDS | {"transpose_kernel": True}),
    "transposed 1-D": (
        nn.ConvTranspose1d(4, 6, 4, 2, 1, dilation=2),
        1,
        nnx.ConvTranspose,
        (4, 6, 4, 2),
        {"padding": 5, "kernel_dilation": 2},
    ),
    "linear": (nn.Linear(4, 4), 0, nnx.Linear, (4, 4), {}),
    "batch norm": (nn.BatchNorm2d(4), 2, nnx.BatchNorm, (4,), {}),
    "bare batch norm": (
        nn.BatchNorm1d(4, affine=False),
        1,
        nnx.BatchNorm,
        (4,),
        {"use_scale": False, "use_bias": False},
    ),
    "layer norm": (nn.LayerNorm(4), 0, nnx.LayerNorm, (4,), {"epsilon": 1e-5}),
    "rms norm": (nn.RMSNorm(4, 1e-6), 0, nnx.RMSNorm, (4,), {}),
    "group norm": (nn.GroupNorm(2, 4, 1e-6), 2, nnx.GroupNorm, (4, 2), {}),
    "instance norm": (nn.InstanceNorm2d(4, 1e-6, affine=True), 2, nnx.InstanceNorm, (4,), {}),
    "prelu": (nn.PReLU(), 1, lambda rngs: nnx.PReLU(), (), {}),
    "depthwise": (
        nn.Conv2d(4, 8, 3, padding=1, groups=4),
        2,
        jd.nnx.DepthwiseConv,
        (4, (3, 3)),
        {"channel_multiplier": 2},
    ),
    "deformable 3-D": (
        originals.Packed3d(4, 2, (3, 1, 3)),
        3,
        jd.nnx.DeformConv,
        (4, 2, (3, 1, 3)),
        {},
    ),
}


@cases(LAYERS)
def test_a_layer(case):
    original, rank, layer, sizes, fields = case
    model, x = loaded(abstract(layer, *sizes, **fields), original), normal(0, (2, *[5] * rank, 4))
    assert_close(call(model, x), in_torch(original, x), 1e-5)


@pytest.mark.parametrize("norm", ["BatchNorm2d", "LayerNorm", "GroupNorm", "InstanceNorm2d"])
def test_the_guides_norms_on_data_far_from_zero(norm):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "porting.md").read_text()
    theirs, ours = re.search(rf"\| `({norm}\(.*?)` \| `(nnx\..*?)\)`", page).groups()
    original = eval(f"nn.{theirs}", {"nn": nn, "c": 4, "g": 2})
    model = abstract(lambda rngs: eval(f"{ours}, rngs=r)", {"nnx": nnx, "c": 4, "g": 2, "r": rngs}))
    jd.convert.load(model, originals.randomised(original).train().state_dict())
    x = 1000 + normal(0, (8, 4) if norm == "LayerNorm" else (2, 5, 5, 4))
    assert_close(call(model, x), in_torch(original, x), 1e-3)


def weight_norm(module, spelling, dim):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of the older one
        return originals.randomised(spelling.weight_norm(module, dim=dim))


@pytest.mark.parametrize("spelling", [nn.utils, nn.utils.parametrizations], ids=["old", "new"])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm(spelling, dim):
    original, x = weight_norm(nn.Conv1d(4, 6, 3, padding=1), spelling, dim), normal(0, (2, 5, 4))
    assert_close(
        call(loaded(abstract(nnx.Conv, 4, 6, 3), original), x), in_torch(original, x), 1e-5
    )

    original = weight_norm(originals.Packed(4, 6, 3, predictor="conv_offset"), spelling, dim)
    _, variables = jd.convert.from_torch(original.state_dict(), "mmcv")
    original(torch.zeros(1, 4, 3, 3).double())  # the older one computes its weight in a call
    want = original.weight.permute(2, 3, 1, 0).detach().numpy()
    assert_close(variables["params"]["kernel"], want, 1e-6)


def test_weights_from_tensorflow():
    original = pytest.importorskip("timm.layers").Conv2dSame(4, 2, 3, 2)
    model = loaded(abstract(nnx.Conv, 4, 2, (3, 3), 2), original, allow_same_padding=True)
    x = normal(0, (2, 6, 7, 4))
    assert_close(call(model, x), in_torch(original, x), 1e-5)


@pytest.mark.parametrize(
    ("size", "stride"), [(1, 1), (2, 1), (3, 1), (2, 2), (3, 2), (4, 2), (2, 3)]
)
def test_a_transposed_same_is_refused_just_where_torch_has_no_such_padding(size, stride):
    plain, x = originals.randomised(nn.ConvTranspose1d(2, 2, size, stride)), normal(0, (1, 5, 2))
    model = loaded(abstract(nnx.ConvTranspose, 2, 2, size, stride), plain, allow_same_padding=True)
    got, agrees = call(model, x), False
    for padding, extra in np.ndindex(size, stride):
        plain.padding, plain.output_padding = (padding,), (extra,)
        want = in_torch(plain, x)
        agrees |= want.shape == got.shape and np.allclose(got, want, atol=1e-5)
    if agrees:
        assert not any(jd.convert.load(model, plain.state_dict()))
    else:
        with pytest.raises(ValueError, match='padding of the model is "SAME"'):
            jd.convert.load(model, plain.state_dict())


@pytest.mark.parametrize(
    ("theirs", "ours", "told"),
    [(1.0, 1.0, None), (1.0, 2.0, 1.0), (2.0, 2.0, 2.0), (2.0, 1.0, 2.0)],
)
def test_a_renamed_predictor_gives_one_output(theirs, ours, told):
    original, x = originals.Torchvision(4, 2, theirs), normal(0, (1, 4, 5, 4))
    model = abstract(jd.nnx.DeformConv, 4, 2, (3, 3), offset_groups=2, mask_scale=ours)
    rename = {"conv": "", "shift": "offset", "gate": "mask"}
    loaded(model, original, rename=rename, mask_scale=told)
    fields = {"mask_scale": told} if told else {}
    twin = jd.convert.from_torch(original.state_dict(), "torchvision", rename=rename, **fields)
    want = in_torch(original, x)
    assert_close((call(model, x), call(jd.convert.to_nnx(*twin), x)), (want, want), 1e-5)


def test_an_embedding_that_is_tied_to_the_head_in_torch_alone():
    original = nn.ModuleDict({"words": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    original.head.weight = original.words.weight
    head = abstract(nnx.Linear, 3, 5, use_bias=False)
    model = loaded(Holder(words=abstract(nnx.Embed, 5, 3), head=head), original)
    want = original.head(original.words(torch.tensor([4, 1]))).detach().numpy()
    assert_close(model.head(model.words(np.array([4, 1]))), want, 1e-5)


def test_multihead_attention():
    original, x = nn.MultiheadAttention(6, 2, batch_first=True), normal(0, (2, 5, 6))
    model = loaded(abstract(nnx.MultiHeadAttention, 2, 6, decode=False), original)
    assert_close(call(model, x), original(*[torch.tensor(wide(x))] * 3)[0].detach().numpy(), 1e-5)


def test_multihead_attention_to_keys_of_another_width():
    original = nn.MultiheadAttention(6, 2, kdim=4, vdim=4, batch_first=True)
    model = abstract(nnx.MultiHeadAttention, 2, 6, in_kv_features=4, decode=False)
    inputs = normal(0, (2, 5, 6)), normal(1, (2, 3, 4)), normal(2, (2, 3, 4))
    got = call(loaded(model, original), *inputs)
    assert_close(got, original(*map(torch.tensor, wide(inputs)))[0].detach().numpy(), 1e-5)


def test_timms_attention_with_its_fused_projections():
    original = pytest.importorskip("timm.models.vision_transformer").Attention(6, 2, qkv_bias=True)
    rename, x = {"qkv": ("query", "key", "value"), "proj": "out"}, normal(0, (2, 5, 6))
    model = loaded(abstract(nnx.MultiHeadAttention, 2, 6, decode=False), original, rename=rename)
    assert_close(call(model, x), original(torch.tensor(wide(x))).detach().numpy(), 1e-5)


def test_tensors_may_be_bfloat16_parameters_and_integer_buffers():
    original = nn.Linear(2, 2).bfloat16()
    original.register_buffer("order", torch.tensor([1, 0]))
    model = abstract(nnx.Linear, 2, 2)
    model.order = nnx.Variable(jax.numpy.zeros(2, int))
    jd.convert.load(model, original.state_dict(keep_vars=True))
    assert model.kernel[...].T.tolist() == original.weight.tolist()
    assert model.order[...].tolist() == [1, 0]


def test_torchvisions_module_alone():
    original = torchvision.ops.DeformConv2d(4, 6, 3, 2, 1, groups=2)
    x, offset = normal(0, (2, 6, 6, 4)), normal(1, (2, 3, 3, 36))
    fields = {"strides": 2, "feature_group_count": 2, "offset_groups": 2}
    model = abstract(jd.nnx.DeformConv, 4, 6, (3, 3), padding=1, mask_scale=1.0, **fields)
    model = loaded(model, original, source="torchvision")
    layer, variables = jd.convert.from_torch(original.state_dict(), "torchvision", **fields)
    want = in_torch(original, x, offset)
    assert_close(call(model, x, None, offset), want, 1e-5)
    assert_close(jax.jit(layer.apply)(variables, x, None, offset), want, 1e-5)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def every_deformable_convolution():
    original = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        originals.Packed(8, 8, 3, 1, 1, predictor="conv_offset", offset_groups=2),
        originals.Packed(8, 8, 3, 1, 1, predictor="conv_offset_mask"),
        originals.Detectron2(8, stride=2),
        originals.BiRefNet(8, 8, 3),
        originals.Torchvision(8, 8),
        ChannelsLast(originals.DCNv3(8, 2, (3, 3), 3, blends=True), originals.DCNv4(8, 2, 3)),
        nn.ConvTranspose2d(8, 2, 2, 2),
    )
    rename = {"5.conv2": "5.0", "5.conv2_offset": "5.0_offset", "5.conv2.norm": "5.1"}
    rename |= {"7.conv": "7", "shift": "offset", "gate": "mask"}
    return originals.randomised(original, 0.2), rename


@pytest.mark.thorough
def test_a_network_with_every_deformable_convolution():
    def build():
        def deform(**fields):
            return jd.nnx.DeformConv(8, 8, (3, 3), padding=1, **fields, rngs=rngs)

        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(3, 8, (3, 3), 2, padding=1, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.relu,
            deform(offset_groups=2),
            deform(mask_scale=1.0),
            nnx.Sequential(deform(strides=2, use_bias=False), nnx.BatchNorm(8, rngs=rngs)),
            deform(use_bias=False, mask_scale=1.0),
            deform(offset_groups=2, mask_scale=1.0),
            nnx.Sequential(
                jd.nnx.DCNv3(8, 8, group=2, center_feature_scale=True, rngs=rngs),
                jd.nnx.DCNv4(8, 8, group=2, dw_kernel_size=(3, 3), rngs=rngs),
            ),
            nnx.ConvTranspose(8, 2, (2, 2), 2, padding=1, rngs=rngs),
        )

    original, rename = every_deformable_convolution()
    model, x = nnx.eval_shape(build), normal(0, (2, 16, 20, 3))
    jd.convert.load(model, original.state_dict(), rename=rename)
    model.eval()
    assert_close(call(model, x), in_torch(original, x), 1e-5)


class DecoderLayer(nnx.Module):
    def __init__(self, rngs):
        self.self_attn = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.encoder_attn = jd.nnx.DeformAttention(8, 8, 2, len(LEVELS), 3, rngs=rngs)
        self.fc1, self.fc2 = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
        self.self_attn_layer_norm, self.encoder_attn_layer_norm, self.final_layer_norm = (
            nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs) for _ in range(3)
        )

    def __call__(self, x, position, boxes, memory):
        x = self.self_attn_layer_norm(x + self.self_attn(x + position, x + position, x))
        x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + position, boxes, memory, LEVELS))
        return self.final_layer_norm(x + self.fc2(nnx.relu(self.fc1(x))))


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List(DecoderLayer(rngs) for _ in range(2))
        self.position = nnx.List([nnx.Linear(4, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)])

    def __call__(self, x, memory, logits):
        boxes = nnx.sigmoid(logits)
        position = self.position[1](nnx.relu(self.position[0](boxes)))
        for layer in self.layers:
            x = layer(x, position, boxes[:, :, None], memory)
        return x


def decoder_of_rt_detr_v2():
    """Its state dict, the names to change, some inputs, and its output for them."""
    pytest.importorskip("transformers")
    from transformers.models.rt_detr_v2 import modeling_rt_detr_v2 as rt_detr

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16, "n_levels": 2, "n_points": 3}
    config = rt_detr.RTDetrV2Config(d_model=8, **{f"decoder_{k}": v for k, v in sizes.items()})
    original = originals.randomised(rt_detr.RTDetrV2Decoder(config))
    rename = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}
    rename |= {"mlp": "", "query_pos_head.layers": "position"}

    arrays = normal(0, (2, 5, 8)), normal(1, (2, 30, 8)), normal(2, (2, 5, 4))
    x, memory, logits = map(torch.tensor, wide(arrays))
    want = original(
        inputs_embeds=x,
        encoder_hidden_states=memory,
        reference_points=logits,
        spatial_shapes=torch.tensor(LEVELS),
        spatial_shapes_list=LEVELS,
    )
    return original.state_dict(), rename, arrays, want.last_hidden_state.detach().numpy()


@pytest.mark.thorough
def test_the_decoder_of_rt_detr_v2():
    (state_dict, rename, arrays, want), model = decoder_of_rt_detr_v2(), abstract(Decoder)
    jd.convert.load(model, state_dict, rename=rename)
    assert_close(call(model, *arrays), want, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Mask2Former", "OneFormer"])
def test_a_mask_that_is_true_for_padding(name):
    module = pytest.importorskip(f"transformers.models.{name.lower()}.modeling_{name.lower()}")
    attention = getattr(module, f"{name}PixelDecoderEncoderMultiscaleDeformableAttention")
    original = attention(8, 2, 2, 3)
    model = loaded(abstract(jd.nnx.DeformAttention, 8, 8, 2, 2, 3), original)
    x, padding = normal(0, (2, 30, 8)), normal(1, (2, 30)) > 0.5
    points = abs(normal(2, (2, 30, 2, 2), scale=0.5))
    shapes = {"spatial_shapes": torch.tensor(LEVELS), "spatial_shapes_list": LEVELS}
    taken = inspect.signature(original.forward).parameters  # which differ by model and version
    want, _ = original(
        torch.tensor(wide(x)),
        torch.tensor(padding),
        encoder_hidden_states=torch.tensor(wide(x)),
        reference_points=torch.tensor(wide(points)),
        **{key: value for key, value in shapes.items() if key in taken},
    )
    assert_close(model(x, points, x, LEVELS, ~padding), want.detach().numpy(), 1e-5)


@pytest.mark.thorough
def test_the_guides_recipe_for_basicvsr():
    original, model = originals.Alignment(4, 4), abstract(guides_alignment(), 4, 4)
    jd.convert.load(model, originals.randomised(original, 0.1).state_dict())
    arrays = [normal(seed, (2, 12, 14, n)) for seed, n in enumerate([8, 12, 2, 2])]
    assert_close(call(model, *arrays), in_torch(original, *arrays), 1e-5)
