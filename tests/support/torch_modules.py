"""PyTorch modules with the originals' keys and conventions, whose own code needs CUDA to build.

They sample with torchvision and `grid_sample`, and share nothing with the package.
"""

import itertools
import math

import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import DeformConv2d, deform_conv2d, roi_align


class Packed(nn.Conv2d):
    """mmcv's, BasicSR's and CenterNet's layers, which differ in their predictor's name."""

    def __init__(self, *args, predictor, offset_groups=1, modulated=True, guide=None, **options):
        super().__init__(*args, **options)
        self.samples, self.predictor = offset_groups * math.prod(self.kernel_size), predictor
        window = self.kernel_size, self.stride, self.padding, self.dilation
        outputs = self.samples * (2 + modulated)
        self.add_module(predictor, nn.Conv2d(guide or self.in_channels, outputs, *window))

    def forward(self, x, guide=None):
        predicted = getattr(self, self.predictor)(x if guide is None else guide)
        offset, logits = predicted[:, : 2 * self.samples], predicted[:, 2 * self.samples :]
        options = self.stride, self.padding, self.dilation
        mask = logits.sigmoid() if logits.numel() else None
        return deform_conv2d(x, offset, self.weight, self.bias, *options, mask)


class BiRefNet(nn.Module):
    def __init__(self, inputs, outputs, size):
        super().__init__()
        self.offset_conv = nn.Conv2d(inputs, 2 * size**2, size, padding=size // 2)
        self.modulator_conv = nn.Conv2d(inputs, size**2, size, padding=size // 2)
        self.regular_conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)

    def forward(self, x):
        conv, mask = self.regular_conv, 2 * self.modulator_conv(x).sigmoid()
        return deform_conv2d(x, self.offset_conv(x), conv.weight, padding=conv.padding, mask=mask)


class Block(nn.Module):
    """What DCNv3 and DCNv4 share. They take channels last."""

    def __init__(self, channels, group, size, scale, remove_center, blends):
        super().__init__()
        across, down = (range(-(n // 2), n // 2 + 1) for n in reversed(size))
        self.taps = [
            tap for tap in itertools.product(across, down) if any(tap) or not remove_center
        ]
        self.group, self.scale, self.blends = group, scale, blends
        if blends:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))

    def aggregate(self, value, offset, weights):
        """`offset` is `(N, H, W, group, taps, 2)`, as (dx, dy)."""
        height, width = value.shape[1:3]
        pixels = torch.stack(torch.meshgrid(*map(torch.arange, (width, height)), indexing="xy"), -1)
        places = pixels[:, :, None, None] + self.scale * (torch.tensor(self.taps) + offset)
        grid = (2 * places + 1) / torch.tensor([width, height]) - 1
        groups = []
        for g, part in enumerate(value.permute(0, 3, 1, 2).chunk(self.group, 1)):
            samples = functional.grid_sample(
                part, grid[:, :, :, g].flatten(1, 2), align_corners=False
            )
            samples = samples.unflatten(2, (height, width))
            groups.append(torch.einsum("nchwk,nhwk->nhwc", samples, weights[:, :, :, g]))
        return torch.cat(groups, -1)

    def blend(self, y, value, guide):
        if not self.blends:
            return y
        logits = (
            guide @ self.center_feature_scale_proj_weight.T + self.center_feature_scale_proj_bias
        )
        return y.lerp(value, logits.sigmoid().repeat_interleave(y.shape[-1] // self.group, -1))


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


class DCNv3(Block):
    def __init__(self, channels, group, size, dw, scale=1.0, remove_center=False, blends=False):
        super().__init__(channels, group, size, scale, remove_center, blends)
        self.dw_conv = nn.Sequential(
            nn.Conv2d(channels, channels, dw, padding=dw // 2, groups=channels),
            nn.Sequential(ChannelsLast(), nn.LayerNorm(channels, 1e-6)),
            nn.GELU(),
        )
        self.offset = nn.Linear(channels, group * len(self.taps) * 2)
        self.mask = nn.Linear(channels, group * len(self.taps))
        self.input_proj, self.output_proj = (nn.Linear(channels, channels) for _ in range(2))

    def forward(self, x):
        value, side = self.input_proj(x), self.dw_conv(x.permute(0, 3, 1, 2))
        offset = self.offset(side).unflatten(-1, (self.group, -1, 2))
        weights = self.mask(side).unflatten(-1, (self.group, -1)).softmax(-1)
        return self.output_proj(self.blend(self.aggregate(value, offset, weights), value, side))


class DCNv4(Block):
    def __init__(self, channels, group, dw=None, remove_center=False, blends=False, projects=True):
        super().__init__(channels, group, (3, 3), 1.0, remove_center, blends)
        self.offset_mask = nn.Linear(channels, 8 * math.ceil(group * len(self.taps) * 3 / 8))
        self.offset_mask_dw = self.value_proj = self.output_proj = nn.Identity()
        if dw:
            self.offset_mask_dw = nn.Conv2d(channels, channels, dw, 1, dw // 2, groups=channels)
        if projects:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, bias=not blends)

    def forward(self, x):
        taps, value = len(self.taps), self.value_proj(x)
        packed = self.offset_mask(self.offset_mask_dw(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        packed = packed[..., : self.group * 3 * taps].unflatten(-1, (self.group, 3 * taps))
        offset, weights = packed.split([2 * taps, taps], -1)
        y = self.aggregate(value, offset.unflatten(-1, (taps, 2)), weights)
        return self.output_proj(self.blend(y, value, y))


class Packed3d(nn.Conv3d):
    """mmcv's form in three dimensions, where a tap moves by (dz, dy, dx). It keeps the size."""

    def __init__(self, inputs, outputs, size):
        padding = [n // 2 for n in size]
        super().__init__(inputs, outputs, size, padding=padding)
        self.conv_offset = nn.Conv3d(inputs, 4 * math.prod(size), size, padding=padding)

    def forward(self, x):
        taps = list(itertools.product(*map(range, self.kernel_size)))
        offsets, logits = self.conv_offset(x).movedim(1, -1).split([3 * len(taps), len(taps)], -1)
        voxels = torch.stack(torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij"), -1)
        y = self.bias[:, None, None, None]
        for k, tap in enumerate(taps):
            moved = torch.tensor(tap) - torch.tensor(self.padding) + offsets[..., 3 * k : 3 * k + 3]
            grid = (2 * (voxels + moved) + 1) / torch.tensor(x.shape[2:]) - 1
            samples = functional.grid_sample(x, grid.flip(-1), align_corners=False)
            samples = samples * logits[:, None, ..., k].sigmoid()
            y = y + torch.einsum("nc...,fc->nf...", samples, self.weight[..., *tap])
        return y


class Detectron2(nn.Module):
    """The middle of its deformable bottleneck. The norm is the convolution's own child."""

    def __init__(self, channels, stride=1, offset_groups=1, modulated=True):
        super().__init__()
        self.pairs = 18 * offset_groups
        self.conv2_offset = nn.Conv2d(channels, self.pairs // 2 * (2 + modulated), 3, stride, 1)
        self.conv2 = DeformConv2d(channels, channels, 3, stride, 1, bias=False)
        self.conv2.norm = nn.BatchNorm2d(channels)

    def convolve(self, x):
        offset, logits = self.conv2_offset(x).tensor_split([self.pairs], 1)
        return self.conv2(x, offset, logits.sigmoid() if logits.numel() else None)

    def forward(self, x):
        return self.conv2.norm(self.convolve(x))


class Torchvision(nn.Module):
    """torchvision's module, with a convolution for its offsets and one for its mask."""

    def __init__(self, inputs, outputs, mask_scale=1.0):
        super().__init__()
        self.conv, self.mask_scale = DeformConv2d(inputs, outputs, 3, padding=1), mask_scale
        self.shift, self.gate = (nn.Conv2d(inputs, n, 3, padding=1) for n in (36, 18))

    def forward(self, x):
        return self.conv(x, self.shift(x), self.mask_scale * self.gate(x).sigmoid())


class Alignment(DeformConv2d):
    """BasicVSR++'s: half of the groups follow each flow, and a stack predicts what they add."""

    def __init__(self, channels, groups):
        super().__init__(2 * channels, channels, 3, padding=1)
        widths = [3 * channels + 4, channels, channels, channels, 27 * groups]
        convs = [nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise(widths)]
        stack = [layer for conv in convs for layer in (conv, nn.LeakyReLU(0.1))]
        self.conv_offset, self.samples = nn.Sequential(*stack[:-1]), 9 * groups

    def forward(self, x, features, *flows):
        predicted = self.conv_offset(torch.cat([features, *flows], 1))
        residue, logits = predicted.tensor_split([2 * self.samples], 1)
        base = torch.cat([flow[:, [1, 0] * (self.samples // 2)] for flow in flows], 1)
        return super().forward(x, base + 10 * residue.tanh(), logits.sigmoid())


class DeformRoIPool(nn.Module):
    """mmcv's two packed poolings. Each bin is cut from a `roi_align` of the box, moved for it."""

    def __init__(self, size, channels, hidden, scale=1.0, ratio=0, gamma=0.1, modulated=True):
        super().__init__()
        self.size, self.gamma, self.modulated = size, gamma, modulated
        self.options = size, scale, ratio, True
        bins = math.prod(size)

        def stack(*widths):
            linears = [nn.Linear(*pair) for pair in itertools.pairwise([bins * channels, *widths])]
            return nn.Sequential(*[part for linear in linears for part in (nn.ReLU(), linear)][1:])

        self.offset_fc = stack(hidden, hidden, 2 * bins)
        if modulated:
            self.mask_fc = stack(hidden, bins)

    def forward(self, x, rois):
        y = roi_align(x, rois, *self.options)
        features = y.flatten(1).clone()
        dx_dy = self.offset_fc(features).unflatten(1, (2, *self.size))
        for i, j in itertools.product(*map(range, self.size)):
            move = self.gamma * dx_dy[..., i, j] * (rois[:, 3:] - rois[:, 1:3])
            moved = torch.cat([rois[:, :1], rois[:, 1:3] + move, rois[:, 3:] + move], 1)
            y[..., i, j] = roi_align(x, moved, *self.options)[..., i, j]
        if self.modulated:
            y = y * self.mask_fc(features).sigmoid().unflatten(1, (1, *self.size))
        return y


def randomised(module, std=0.3):
    """In float64 and for inference, with running statistics that are far from their start."""
    torch.manual_seed(0)
    for name, tensor in module.double().eval().state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point() and not name.endswith("points_scale"):
            tensor.normal_(std=std)
    return module
