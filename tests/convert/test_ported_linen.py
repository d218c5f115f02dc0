"""What `convert.load_linen` fills gives what its PyTorch original gives, on random weights."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from tests.convert.test_load_linen import compact, init_of
from tests.convert.test_ported_models import (
    LAYERS,
    decoder_of_rt_detr_v2,
    every_deformable_convolution,
    in_torch,
    originals,
    torch,
)
from tests.layers.test_linen_sampling import LEVELS
from tests.support.harness import assert_close, normal, wide


def output(model, state_dict, *arrays, **options):
    with jax.numpy_rank_promotion("allow"):
        variables, _ = jd.convert.load_linen(init_of(model, *arrays), state_dict, **options)
        return jax.jit(model.apply)(variables, *arrays)


def in_linen(layer, sizes, fields):
    """The twin of an NNX layer, which is not told the channels of its input."""
    name = {nnx.Linear: "Dense"}.get(layer, layer.__name__ if sizes else "PReLU")
    twin = getattr(jd.linen, name, None) or getattr(nn, name)
    return twin(*([True] if name == "BatchNorm" else sizes[1:]), **fields)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    original, rank, *layer = LAYERS[name]
    state_dict, x = originals.randomised(original).state_dict(), normal(0, (2, *[5] * rank, 4))
    assert_close(output(in_linen(*layer), state_dict, x), in_torch(original, x), 1e-5)


def test_an_embedding_that_is_tied_to_the_head():
    def call(_, tokens):
        words = nn.Embed(5, 3, name="words")
        return words.attend(words(tokens))

    table = normal(0, (5, 3))
    state_dict = {"words.weight": table, "head.weight": table}
    got = output(compact(call), state_dict, np.array([4, 1]), rename={"head": None})
    assert_close(got, table[[4, 1]] @ table.T, 1e-5)


def test_multihead_attention():
    original = originals.randomised(torch.nn.MultiheadAttention(6, 2, batch_first=True))
    x = normal(0, (2, 5, 6))
    want = original(*[torch.tensor(wide(x))] * 3)[0].detach().numpy()
    assert_close(output(nn.MultiHeadAttention(2), original.state_dict(), x), want, 1e-5)


def test_roi_pooling():
    original = originals.randomised(originals.DeformRoIPool((2, 3), 4, 5))
    x, boxes = normal(0, (1, 8, 8, 4)), np.float32([[[1, 2, 6, 7]]])
    got = output(jd.linen.DeformRoIPool((2, 3), hidden_features=5), original.state_dict(), x, boxes)
    want = original(
        torch.tensor(wide(x)).movedim(-1, 1), torch.tensor([[0.0, 1, 2, 6, 7]]).double()
    )
    assert_close(got[0], want.movedim(1, -1).detach().numpy(), 1e-5)


@pytest.mark.thorough
def test_a_network_with_every_deformable_convolution():
    def deform(**fields):
        return jd.linen.DeformConv(8, (3, 3), padding=1, **fields)

    blocks = [
        jd.linen.DCNv3(8, group=2, center_feature_scale=True),
        jd.linen.DCNv4(8, group=2, dw_kernel_size=(3, 3)),
    ]
    layers = [
        nn.Conv(8, (3, 3), 2, padding=1),
        nn.BatchNorm(True),
        nn.relu,
        deform(offset_groups=2),
        deform(mask_scale=1.0),
        nn.Sequential([deform(strides=2, use_bias=False), nn.BatchNorm(True)]),
        deform(use_bias=False, mask_scale=1.0),
        deform(offset_groups=2),
        nn.Sequential(blocks),
        nn.ConvTranspose(2, (2, 2), 2, padding=1),
    ]
    (original, rename), x = every_deformable_convolution(), normal(0, (2, 16, 20, 3))
    got = output(nn.Sequential(layers), original.state_dict(), x, rename=rename, mask_scale=1.0)
    assert_close(got, in_torch(original, x), 1e-5)


class DecoderLayer(nn.Module):
    @nn.compact
    def __call__(self, x, position, boxes, memory):
        def norm(name, x):
            return nn.LayerNorm(1e-5, name=f"{name}_layer_norm")(x)

        attend = nn.MultiHeadAttention(2, name="self_attn")
        x = norm("self_attn", x + attend(x + position, x + position, x))
        attend = jd.linen.DeformAttention(8, 2, len(LEVELS), 3, name="encoder_attn")
        x = norm("encoder_attn", x + attend(x + position, boxes, memory, LEVELS))
        return norm("final", x + nn.Dense(8, name="fc2")(nn.relu(nn.Dense(16, name="fc1")(x))))


class Decoder(nn.Module):
    def setup(self):
        self.layers = [nn.remat(DecoderLayer)() for _ in range(2)]
        self.position = nn.Dense(16), nn.Dense(8)

    def __call__(self, x, memory, logits):
        boxes = nn.sigmoid(logits)
        position = self.position[1](nn.relu(self.position[0](boxes)))
        for layer in self.layers:
            x = layer(x, position, boxes[:, :, None], memory)
        return x


@pytest.mark.thorough
def test_the_decoder_of_rt_detr_v2():
    state_dict, rename, arrays, want = decoder_of_rt_detr_v2()
    assert_close(output(Decoder(), state_dict, *arrays, rename=rename), want, 1e-5)
