"""The ops as naive float64 loops, with gradients by hand. Nothing here comes from the package."""

import itertools
import math

import numpy as np


def line(p, size, border):
    """(pixel, weight, slope) for the pixels that position `p` reads along one axis."""
    if border == "mmcv" and not -1 < p < size:
        return []
    if border == "caffe" and not 0 <= p < size:
        return []
    if border == "caffe" and p >= size - 1:
        return [(size - 1, 1.0, 0.0)]
    low = math.floor(p)
    both = [(low, 1 - (p - low), -1.0), (low + 1, p - low, 1.0)]
    return [corner for corner in both if 0 <= corner[0] < size]


def corners(position, image, border):
    """(pixel, weight, slope along each axis) for the pixels that a position reads."""
    lines = [line(p, size, border) for p, size in zip(position, image, strict=True)]
    for corner in itertools.product(*lines):
        pixel, weights, slopes = zip(*corner, strict=True)
        rest = [math.prod(weights[:a] + weights[a + 1 :]) for a in range(len(image))]
        yield pixel, math.prod(weights), np.multiply(slopes, rest)


def im2col(arrays, cotangent, *, size, strides, padding, dilation, border):
    """`deform_im2col` and its gradients, for one batch axis and explicit padding."""
    x, rank, taps = arrays["x"], len(size), math.prod(size)
    offset = arrays["offset"].reshape(*arrays["offset"].shape[:-1], -1, taps, rank)
    mask = arrays.get("mask", np.ones(offset.shape[:-1])).reshape(offset.shape[:-1])
    depth = x.shape[-1] // offset.shape[-3]
    out = np.zeros((*offset.shape[:-3], taps, x.shape[-1]))
    dx, doffset, dmask = np.zeros_like(x), np.zeros_like(offset), np.zeros_like(mask)
    lows = [low for low, _ in padding]
    for sample in np.ndindex(mask.shape):
        n, *place, group, k = sample
        tap = np.unravel_index(k, size)
        position = np.multiply(place, strides) - lows + np.multiply(tap, dilation) + offset[sample]
        channels = slice(group * depth, (group + 1) * depth)
        row = (n, *place, k, channels)
        for pixel, weight, slopes in corners(position, x.shape[1:-1], border):
            value = x[n, *pixel, channels]
            out[row] += mask[sample] * weight * value
            dx[n, *pixel, channels] += mask[sample] * weight * cotangent[row]
            doffset[sample] += mask[sample] * slopes * (value @ cotangent[row])
            dmask[sample] += weight * (value @ cotangent[row])
    gradients = {"x": dx, "offset": doffset, "mask": dmask}
    return out, {name: gradients[name].reshape(array.shape) for name, array in arrays.items()}


def conv(arrays, cotangent, **geometry):
    """`deform_conv` and its gradients, through a dense kernel with zeros between the groups."""
    *size, group_channels, features = arrays["kernel"].shape
    channels = arrays["x"].shape[-1]
    groups = channels // group_channels
    linked = np.kron(np.eye(groups), np.ones((group_channels, features // groups)))
    dense = np.tile(arrays["kernel"].reshape(-1, group_channels, features), (groups, 1)) * linked
    sampled = {name: a for name, a in arrays.items() if name not in ("kernel", "bias")}
    dcolumns = np.tensordot(cotangent, dense, (-1, -1))
    columns, gradients = im2col(sampled, dcolumns, size=size, **geometry)
    places = list(range(cotangent.ndim - 1))
    ddense = np.tensordot(columns, cotangent, (places, places)) * linked
    gradients["kernel"] = ddense.reshape(*size, groups, group_channels, features).sum(-3)
    if "bias" in arrays:
        gradients["bias"] = cotangent.sum(tuple(places))
    return np.tensordot(columns, dense, 2) + arrays.get("bias", 0), gradients
