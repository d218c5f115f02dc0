"""Loads timm's pretrained ConvNeXt-Atto into a Flax model, and checks its logits against torch's.

It needs the `demo` and `torch` extras, and downloads the weights from Hugging Face. The photograph
comes with scikit-learn. It is by danielbuechele, under CC BY 2.0.
"""

import itertools
from typing import Any

import jax
import numpy as np
import timm
import torch
from flax import nnx
from jax import Array
from PIL import Image
from sklearn.datasets import load_sample_image

import jaxdeform as jd

WIDTHS, DEPTHS = (40, 80, 160, 320), (2, 2, 6, 2)


def norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-6, use_fast_variance=False, rngs=rngs)


def patches(inputs: int, outputs: int, size: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(inputs, outputs, (size, size), size, padding=0, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv_dw = jd.nnx.DepthwiseConv(width, (7, 7), padding=3, rngs=rngs)
        self.norm = norm(width, rngs)
        self.fc1, self.fc2 = patches(width, 4 * width, 1, rngs), patches(4 * width, width, 1, rngs)
        self.gamma = nnx.Param(jax.numpy.full(width, 1e-6))

    def __call__(self, x: Array) -> Array:
        y = self.fc2(nnx.gelu(self.fc1(self.norm(self.conv_dw(x))), approximate=False))
        return x + self.gamma[...] * y


class Stage(nnx.Module):
    def __init__(self, inputs: int, width: int, depth: int, rngs: nnx.Rngs) -> None:
        halve = [norm(inputs, rngs), patches(inputs, width, 2, rngs)] if inputs != width else []
        self.downsample = nnx.List(halve)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(depth))

    def __call__(self, x: Array) -> Array:
        for layer in itertools.chain(self.downsample, self.blocks):
            x = layer(x)
        return x


class ConvNeXt(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Sequential(patches(3, WIDTHS[0], 4, rngs), norm(WIDTHS[0], rngs))
        sizes = zip((WIDTHS[0], *WIDTHS[:-1]), WIDTHS, DEPTHS, strict=True)
        self.stages = nnx.Sequential(*(Stage(*size, rngs) for size in sizes))
        self.norm, self.fc = norm(WIDTHS[-1], rngs), nnx.Linear(WIDTHS[-1], 1000, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.fc(self.norm(self.stages(self.stem(x)).mean((-3, -2))))


def difference(model: nnx.Module, original: Any) -> float:
    """The largest between the two models' logits on a photograph. Prints what both see in it."""
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    x = prepare(Image.fromarray(load_sample_image("china.jpg")))[None]
    with torch.no_grad():
        want = original(x)[0].numpy()
    with jax.default_matmul_precision("highest"):  # a GPU's default is coarser
        got = np.asarray(nnx.jit(lambda model, x: model(x))(model, x.permute(0, 2, 3, 1).numpy()))[
            0
        ]
    print("    Flax     torch")
    for index in got.argsort()[:-4:-1]:
        name = timm.data.ImageNetInfo().index_to_description(index)
        print(f"{got[index]:8.5f}  {want[index]:8.5f}  {name}")
    return float(abs(got - want).max())


def main() -> None:
    original = timm.create_model("hf_hub:timm/convnext_atto.d2_in1k", pretrained=True).eval()
    model = nnx.eval_shape(lambda: ConvNeXt(nnx.Rngs(0)))
    jd.convert.load(model, original.state_dict(), rename={"mlp": "", "head": ""})

    error = difference(model, original)
    print(f"largest difference over the 1000 logits: {error:.1e}")
    if not error <= 1e-4:
        raise SystemExit("That is more than 1e-4.")


if __name__ == "__main__":
    main()
