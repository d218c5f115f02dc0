"""The models of `models` in torch, channels last, as functions of the same parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import inputs, models
from benchmarks.cases.sampling import Levels, level_tensors
from benchmarks.harness import torch_runtime

Parameters = Mapping[str, Tensor]  # by Flax's path, such as "stem/kernel"
Model = Callable[[Parameters, Tensor], Tensor]


def in_torch_layout(name: str, array: np.ndarray) -> Tensor:
    tensor = torch.tensor(array, device=torch_runtime.device())
    if name.endswith("kernel") and tensor.ndim == 4:
        return tensor.permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
    return tensor.T.contiguous() if name.endswith("kernel") else tensor


def _conv(p: Parameters, name: str, x: Tensor, stride: int, padding: int) -> Tensor:
    kernel = p[f"{name}/kernel"]
    groups = x.shape[1] // kernel.shape[1]
    return functional.conv2d(x, kernel, p.get(f"{name}/bias"), stride, padding, 1, groups)


def _dense(p: Parameters, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, p[f"{name}/kernel"], p[f"{name}/bias"])


def _layer_norm(p: Parameters, name: str, x: Tensor) -> Tensor:
    """Autocast would leave its result, and so every residual sum, in float32."""
    y = functional.layer_norm(x, x.shape[-1:], p[f"{name}/scale"], p[f"{name}/bias"], 1e-6)
    return y.to(x.dtype)


def resnet(model: models.ResNet) -> Model:
    from torchvision.ops import deform_conv2d

    stages = model.stages

    def norm(p: Parameters, name: str, x: Tensor) -> Tensor:
        mean, var, scale, bias = (p[f"{name}_norm/{n}"] for n in ("mean", "var", "scale", "bias"))
        return functional.batch_norm(x, mean, var, scale, bias)

    def conv(p: Parameters, name: str, x: Tensor, stride: int = 1) -> Tensor:
        return norm(p, name, _conv(p, name, x, stride, p[f"{name}/kernel"].shape[-1] // 2))

    def deform(p: Parameters, name: str, x: Tensor, stride: int) -> Tensor:
        """torchvision takes channels first, and under autocast float32."""
        offset, logits = _conv(p, f"{name}/offset", x, stride, 1).float().split([18, 9], 1)
        operands = x, offset, p[f"{name}/kernel"], 2 * logits.sigmoid()
        wide, offset, kernel, mask = (t.float().contiguous() for t in operands)
        y = deform_conv2d(wide, offset, kernel, None, stride, 1, mask=mask)
        return norm(p, name, y.to(x.dtype).contiguous(memory_format=torch.channels_last))

    def apply(p: Parameters, x: Tensor) -> Tensor:
        x = functional.max_pool2d(conv(p, "stem", x.movedim(-1, 1), 2).relu(), 3, 2, 1)
        for stage, (_, blocks) in enumerate(stages):
            for block in range(blocks):
                name, stride = f"{stage}_{block}", 2 if stage and not block else 1
                y = conv(p, f"{name}_reduce", x).relu()
                y = (deform if stage else conv)(p, f"{name}_middle", y, stride).relu()
                y = conv(p, f"{name}_expand", y)
                x = (y + (x if block else conv(p, f"{name}_skip", x, stride))).relu()
        return x.movedim(1, -1)

    return apply


def _grid_samples(levels: Levels) -> Callable[..., Tensor]:
    """Deformable DETR's own fallback."""

    def attend(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in levels], -1)
        grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
        samples = [
            functional.grid_sample(
                maps[i].unflatten(-1, level), grids[:, :, i], align_corners=False
            )
            for i, level in enumerate(levels)
        ]
        y = (torch.cat(samples, -1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
        return y.reshape(len(value), -1, y.shape[-1]).transpose(1, 2)

    return attend


def _deformops(levels: Levels) -> Callable[..., Tensor]:
    from deformops.registry import msda

    shapes, starts = level_tensors(levels)
    return lambda value, at, weights: msda(value, shapes, starts, at, weights.to(value.dtype))


def encoder(model: models.Encoder, deformops: bool = False) -> Model:
    levels, depth, device = model.levels, model.depth, torch_runtime.device()
    attend = (_deformops if deformops else _grid_samples)(levels)
    centres = torch.tensor(np.asarray(inputs.pixel_centres(levels)), device=device)
    sizes = torch.tensor([[level[::-1]] for level in levels], device=device)

    def attention(p: Parameters, name: str, x: Tensor) -> Tensor:
        value, offsets, logits = (
            _dense(p, f"{name}/{part}", x).unflatten(-1, (models.HEADS, -1))
            for part in ("value_proj", "sampling_offsets", "attention_weights")
        )
        offsets = offsets.float().unflatten(-1, (len(levels), models.POINTS, 2))
        y = attend(value, centres[:, None, None, None] + offsets / sizes, logits.softmax(-1))
        return _dense(p, f"{name}/output_proj", y)

    def apply(p: Parameters, x: Tensor) -> Tensor:
        for i in range(depth):
            x = _layer_norm(p, f"{i}_attention_norm", x + attention(p, f"{i}_attention", x))
            hidden = _dense(p, f"{i}_expand", x).relu()
            x = _layer_norm(p, f"{i}_norm", x + _dense(p, f"{i}_reduce", hidden))
        return x

    return apply


def convnext(model: models.ConvNeXt) -> Model:
    stages = model.stages

    def conv(p: Parameters, name: str, x: Tensor, stride: int, padding: int = 0) -> Tensor:
        return _conv(p, name, x.movedim(-1, 1), stride, padding).movedim(1, -1)

    def apply(p: Parameters, x: Tensor) -> Tensor:
        x = _layer_norm(p, "0_norm", conv(p, "0_down", x, 4))
        for stage, (_, blocks) in enumerate(stages):
            if stage:
                x = conv(p, f"{stage}_down", _layer_norm(p, f"{stage}_norm", x), 2)
            for block in range(blocks):
                name = f"{stage}_{block}"
                y = _layer_norm(p, f"{name}_norm", conv(p, f"{name}_window", x, 1, 3))
                y = _dense(p, f"{name}_reduce", functional.gelu(_dense(p, f"{name}_expand", y)))
                x = x + p[f"{name}_scale"].to(y.dtype) * y
        return _dense(p, "head", _layer_norm(p, "norm", x.mean((1, 2))))

    return apply


def twin(model: Any, deformops: bool) -> Model:
    """Of a Flax model."""
    if isinstance(model, models.Encoder):
        return encoder(model, deformops)
    return resnet(model) if isinstance(model, models.ResNet) else convnext(model)
