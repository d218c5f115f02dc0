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


def taps(image, out, size, strides, padding, dilation):
    """(output, tap, pixel) for every tap that lands in the image."""
    lows = [low for low, _ in padding]
    for place, tap in itertools.product(np.ndindex(out), np.ndindex(size)):
        pixel = np.multiply(place, strides) - lows + np.multiply(tap, dilation)
        if np.all((pixel >= 0) & (pixel < image)):
            yield place, tap, tuple(pixel)


def depthwise(arrays, cotangent, **geometry):
    x, kernel = arrays["x"], arrays["kernel"]
    multiplier = kernel.shape[-1] // x.shape[-1]
    out, dx, dkernel = np.zeros_like(cotangent), np.zeros_like(x), np.zeros_like(kernel)
    for place, tap, pixel in taps(x.shape[1:-1], out.shape[1:-1], kernel.shape[:-2], **geometry):
        values, incoming = x[:, *pixel].repeat(multiplier, -1), cotangent[:, *place]
        out[:, *place] += values * kernel[tap]
        dx[:, *pixel] += (incoming * kernel[tap]).reshape(len(x), -1, multiplier).sum(-1)
        dkernel[tap] += (values * incoming).sum(0)
    gradients = {"x": dx, "kernel": dkernel, "bias": cotangent.reshape(-1, out.shape[-1]).sum(0)}
    return out + arrays.get("bias", 0), {name: gradients[name] for name in arrays}


def activated(linear, activation, arrays, cotangent):
    """Another of these functions, and then "silu" or "relu"."""
    z, _ = linear(arrays, cotangent)
    gate = 1 / (1 + np.exp(-z)) if activation == "silu" else 1.0 * (z > 0)
    return z * gate, linear(arrays, cotangent * (gate + z * gate * (1 - gate)))[1]


def expand(arrays, cotangent, *, size, order, **geometry):
    x, out, dx = arrays["x"], np.zeros_like(cotangent), np.zeros_like(arrays["x"])
    channels, count = np.arange(x.shape[-1]), math.prod(size)
    for place, tap, pixel in taps(x.shape[1:-1], out.shape[1:-1], size, **geometry):
        k = np.ravel_multi_index(tap, size)
        columns = channels * count + k if order == "channel" else k * len(channels) + channels
        out[:, *place][:, columns] = x[:, *pixel]
        dx[:, *pixel] += cotangent[:, *place][:, columns]
    return out, {"x": dx}


def upsample(arrays, cotangent):
    x, out, dx = arrays["x"], np.zeros_like(cotangent), np.zeros_like(arrays["x"])
    for place in np.ndindex(out.shape[1:-1]):
        pixel = np.multiply(place, x.shape[1:-1]) // out.shape[1:-1]
        out[:, *place] = x[:, *pixel]
        dx[:, *pixel] += cotangent[:, *place]
    return out, {"x": dx}


def normalize(arrays, cotangent, *, ord=2, axis=-1, fix_gradient=False, bp_norm=True):
    """With the norm as a second output."""
    x, (dy, dnorm) = arrays["x"], cotangent
    if ord == 2:
        norm = np.sqrt(np.sum(x**2, axis, keepdims=True) + 1e-12)
    else:
        norm = np.sum(np.abs(x), axis, keepdims=True) + 1e-6
    y = x / norm
    direction = y if ord == 2 else np.sign(x)
    dx = (dy - direction * np.sum(y * dy, axis, keepdims=True)) / (1 if fix_gradient else norm)
    return (y, norm), {"x": dx + bp_norm * dnorm * direction}


def weighted_sums(image_of, position_of, weights, cotangent, border):
    """Sums of samples over the last axis of `weights`, with gradients to positions and weights.

    `image_of(sample)` gives a sample's image and a view of its gradient, which is added to.
    """
    out, dweights, dpositions = np.zeros_like(cotangent), np.zeros_like(weights), {}
    for sample in np.ndindex(weights.shape):
        (image, dimage), incoming = image_of(sample), cotangent[sample[:-1]]
        dpositions[sample] = np.zeros(image.ndim - 1)
        for pixel, weight, slopes in corners(position_of(sample), image.shape[:-1], border):
            out[sample[:-1]] += weights[sample] * weight * image[pixel]
            dimage[pixel] += weights[sample] * weight * incoming
            dpositions[sample] += weights[sample] * slopes * (image[pixel] @ incoming)
            dweights[sample] += weight * (image[pixel] @ incoming)
    return out, np.reshape(list(dpositions.values()), (*weights.shape, -1)), dweights


def aggregate(arrays, cotangent, *, size, strides, padding, dilation, border, scale, remove_center):
    grid = list(np.ndindex(size))
    if remove_center:
        del grid[len(grid) // 2]
    weights = arrays["weights"].reshape(*cotangent.shape[:-1], -1, len(grid))
    offset, groups = arrays["offset"].reshape(*weights.shape, len(size)), weights.shape[-2]
    x = arrays["x"].reshape(*arrays["x"].shape[:-1], groups, -1)
    dx, centre = np.zeros_like(x), np.multiply(dilation, np.subtract(size, 1)) // 2

    def position_of(sample):
        _, *place, _, k = sample
        start = np.multiply(place, strides) - [low for low, _ in padding] + centre
        return start + scale * (np.multiply(grid[k], dilation) - centre + offset[sample])

    def image_of(sample):
        return (a[sample[0], ..., sample[-2], :] for a in (x, dx))

    incoming = cotangent.reshape(*weights.shape[:-1], -1)
    out, dposition, dweights = weighted_sums(image_of, position_of, weights, incoming, border)
    gradients = {"x": dx, "offset": scale * dposition, "weights": dweights}
    return out.reshape(cotangent.shape), {
        n: gradients[n].reshape(a.shape) for n, a in arrays.items()
    }


def attention(arrays, cotangent, *, levels, points, method, border):
    value, dvalue = arrays["value"], np.zeros_like(arrays["value"])
    weights = arrays["weights"].reshape(*arrays["weights"].shape[:3], -1)
    level_of = np.repeat(range(len(levels)), points)
    sizes, firsts = np.array(levels)[level_of], np.cumsum([0, *map(math.prod, levels)])
    scaled = arrays["locations"].reshape(*weights.shape, 2)[..., ::-1] * sizes
    positions = scaled - 0.5 if method == "bilinear" else np.trunc(scaled + 0.5).clip(0, sizes - 1)

    def image_of(sample):
        n, _, head, k = sample
        rows = slice(*firsts[level_of[k] : level_of[k] + 2])
        return (a[n, rows, head].reshape(*sizes[k], -1) for a in (value, dvalue))

    incoming = cotangent.reshape(*weights.shape[:-1], -1)
    out, dposition, dweights = weighted_sums(
        image_of, positions.__getitem__, weights, incoming, border
    )
    dlocations = (dposition * sizes)[..., ::-1] * (method == "bilinear")
    gradients = {"value": dvalue, "locations": dlocations, "weights": dweights}
    return out.reshape(cotangent.shape), {
        n: gradients[n].reshape(a.shape) for n, a in arrays.items()
    }


def grid_position(coordinate, size, padding_mode, align_corners):
    """A normalised coordinate's position in pixels, and the slope of that."""
    low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    slope = (high - low) / 2
    position = low + (coordinate + 1) * slope
    while padding_mode == "reflection" and high > low and not low <= position <= high:
        position, slope = 2 * (low if position < low else high) - position, -slope
    if padding_mode != "zeros" and not 0 < position < size - 1:
        return min(max(position, 0), size - 1), 0.0
    return position, slope


def grid_sample(arrays, cotangent, *, mode, padding_mode, align_corners):
    x, grid, dx = arrays["x"], arrays["grid"], np.zeros_like(arrays["x"])
    positions, slopes = np.vectorize(grid_position, "dd")(
        grid[..., ::-1], x.shape[1:-1], padding_mode, align_corners
    )
    if mode == "nearest":
        positions, slopes = np.rint(positions), 0 * slopes
    out, dpositions, _ = weighted_sums(
        lambda sample: (x[sample[0]], dx[sample[0]]),
        lambda sample: positions[sample[:-1]],
        np.ones((*grid.shape[:-1], 1)),
        cotangent,
        "zeros",
    )
    return out, {"x": dx, "grid": (dpositions[..., 0, :] * slopes)[..., ::-1]}


def roi_samples(low, high, offset, scale, bins, index, size, sampling_ratio, aligned):
    """Along one axis of a bin: (pixel, weight, its derivatives to `low`, `high` and `offset`)."""
    start, extent, stretches = low * scale - aligned / 2, (high - low) * scale, True
    if not aligned and extent < 1:
        extent, stretches = 1.0, False
    count = sampling_ratio or math.ceil(extent / bins)
    for i in range(count):
        share = (index + (i + 0.5) / count) / bins + offset
        p = start + (index * count + i + 0.5) * extent / (bins * count) + offset * extent
        moves = np.array([scale * (1 - share * stretches), scale * share * stretches, extent])
        if -1 <= p <= size:
            for pixel, weight, slope in line(max(p, 0), size, "caffe") or [(size - 1, 1.0, 0.0)]:
                yield pixel, weight / count, slope * (p >= 0) * moves / count


def roi_level(box, scales):
    """For a pyramid of successive octaves, the finest first."""
    area = (box[2] - box[0]) * (box[3] - box[1])
    level = math.floor(4 + math.log2(math.sqrt(area) / 224) + 1e-6) if area > 0 else -math.inf
    return int(np.clip(level + math.log2(scales[0]), 0, len(scales) - 1))


def roi_align(arrays, cotangent, *, scales, sampling_ratio, aligned, offset_scale, levels=None):
    """For one batch axis, and maps that are named `x0`, `x1` and so on."""
    boxes, bins = arrays["boxes"], cotangent.shape[2:4]
    offset = arrays.get("offset", np.zeros((*cotangent.shape[:4], 2)))
    out = np.zeros_like(cotangent)
    gradients = {name: np.zeros_like(a) for name, a in (arrays | {"offset": offset}).items()}
    for place in np.ndindex(cotangent.shape[:4]):
        n, r, *index = place
        level = roi_level(boxes[n, r], scales) if levels is None else levels[n, r]
        x, lines = arrays[f"x{level}"], []
        for axis, sides in enumerate([[1, 3], [0, 2]]):
            box = *boxes[n, r, sides], offset[place][axis] * offset_scale, scales[level]
            axis = bins[axis], index[axis], x.shape[1 + axis]
            lines.append(roi_samples(*box, *axis, sampling_ratio, aligned))
        for (row, a, da), (column, b, db) in itertools.product(*lines):
            out[place] += a * b * x[n, row, column]
            gradients[f"x{level}"][n, row, column] += a * b * cotangent[place]
            down, across = np.array([da * b, db * a]) * (x[n, row, column] @ cotangent[place])
            gradients["boxes"][n, r] += across[0], down[0], across[1], down[1]
            gradients["offset"][place] += down[2] * offset_scale, across[2] * offset_scale
    return out, {name: gradients[name] for name in arrays}
