"""Pretrained models, loaded into Flax, give torch's logits on a photograph."""

import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from tests.convert.test_load_linen import compact, init_of
from tests.tooling.test_docs import ROOT

pytestmark = pytest.mark.thorough


def require_model(name):
    """Skips where the model cannot be had, except in CI, where that is a failure."""
    for package in ("torch", "timm", "sklearn"):
        pytest.importorskip(package)
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download the model: {error}")


def test_the_convnext_example():
    require_model("timm/convnext_atto.d2_in1k")
    command = [sys.executable, "-m", "examples.convnext"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"logits: (\S+)", output)[1]) < 1e-4


def conv(original):
    sizes = original.kernel_size, original.stride
    options = {"padding": original.padding, "use_bias": original.bias is not None}
    if original.groups > 1:
        return jd.nnx.DepthwiseConv(original.in_channels, *sizes, **options, rngs=nnx.Rngs(0))
    return nnx.Conv(
        original.in_channels, original.out_channels, *sizes, **options, rngs=nnx.Rngs(0)
    )


class NormAct(nnx.BatchNorm):
    def __init__(self, original):
        super().__init__(original.num_features, use_running_average=True, rngs=nnx.Rngs(0))
        self.act = {"ReLU": nnx.relu, "Hardswish": nnx.hard_swish}.get(type(original.act).__name__)

    def __call__(self, x):
        y = super().__call__(x)
        return self.act(y) if self.act else y


class SqueezeExcite(nnx.Module):
    def __init__(self, original):
        self.conv_reduce, self.conv_expand = conv(original.conv_reduce), conv(original.conv_expand)

    def __call__(self, x):
        squeezed = nnx.relu(self.conv_reduce(x.mean((1, 2), keepdims=True)))
        return x * nnx.hard_sigmoid(self.conv_expand(squeezed))


class Chain(nnx.Module):
    """A part of MobileNetV3 that runs its children in order, with their sizes and no weights."""

    def __init__(self, original):
        layers = {"Conv2d": conv, "BatchNormAct2d": NormAct, "SqueezeExcite": SqueezeExcite}
        self.names = tuple(name for name, _ in original.named_children())
        self.has_skip = getattr(original, "has_skip", False)
        for name, child in original.named_children():
            setattr(self, name, layers.get(type(child).__name__, Chain)(child))

    def __call__(self, x):
        y = x
        for name in self.names:
            y = getattr(self, name)(y)
        return x + y if self.has_skip else y


class MobileNetV3(nnx.Module):
    def __init__(self, original):
        self.conv_stem, self.bn1 = conv(original.conv_stem), NormAct(original.bn1)
        self.blocks, self.conv_head = Chain(original.blocks), conv(original.conv_head)
        self.classifier = nnx.Linear(1024, 1000, rngs=nnx.Rngs(0))

    def __call__(self, x):
        x = self.blocks(self.bn1(self.conv_stem(x))).mean((1, 2), keepdims=True)
        return self.classifier(nnx.hard_swish(self.conv_head(x))[:, 0, 0])


def test_mobilenet_from_its_file_and_then_deformable():
    name = "timm/mobilenetv3_small_100.lamb_in1k"
    file = require_model(name)
    import safetensors.numpy
    import timm

    from examples.convnext import difference

    original = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    model = nnx.eval_shape(lambda: MobileNetV3(original))
    jd.convert.load(model, safetensors.numpy.load_file(file))
    deformable = jd.training.make_deformable(model)
    assert isinstance(deformable.conv_stem, jd.nnx.DeformConv)
    assert difference(model, original) < 1e-4
    assert difference(deformable, original) < 1e-4


def linen_part(original, path, x):
    """A part of either model, inside a compact method. Each layer is named by its whole path."""
    kind = type(original).__name__

    def run(x, *names):
        for name in names:
            x = linen_part(getattr(original, name), f"{path}.{name}".lstrip("."), x)
        return x

    children = [name for name, _ in original.named_children()]
    match kind:
        case "Conv2d":
            sizes, padding = (original.kernel_size, original.stride), original.padding
            options = {"padding": padding, "use_bias": original.bias is not None, "name": path}
            if original.groups > 1:
                return jd.linen.DepthwiseConv(*sizes, **options)(x)
            return nn.Conv(original.out_channels, *sizes, **options)(x)
        case "Linear":
            return nn.Dense(original.out_features, name=path)(x)
        case "BatchNormAct2d":
            return run(nn.BatchNorm(True, name=path)(x), "act")
        case "LayerNorm2d":
            return nn.LayerNorm(use_fast_variance=False, name=path)(x)
        case "SelectAdaptivePool2d":
            return x.mean((1, 2), keepdims=True)
        case "SqueezeExcite":
            return x * run(x.mean((1, 2), keepdims=True), *children)
        case "ConvNeXtBlock":
            return x + Gain(name=path)(run(x, *children))
        case "ReLU" | "Hardswish" | "Hardsigmoid":
            return getattr(nn, kind.lower().replace("hard", "hard_"))(x)
        case "GELU":
            return nn.gelu(x, approximate=False)
    return x + run(x, *children) if getattr(original, "has_skip", False) else run(x, *children)


class Gain(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gamma", nn.initializers.ones, x.shape[-1:])[None, None, None]


@pytest.mark.parametrize("name", ["mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k"])
def test_in_linen(name):
    require_model(f"timm/{name}")
    import timm

    from examples.convnext import difference

    original = timm.create_model(f"hf_hub:timm/{name}", pretrained=True).eval()
    model = compact(lambda _, x: linen_part(original, "", x)[:, 0, 0])
    init = init_of(model, np.ones((1, 32, 32, 3), np.float32))
    variables, _ = jd.convert.load_linen(init, original.state_dict())
    assert difference(jax.tree_util.Partial(model.apply, variables), original) < 1e-4
