"""The ops that sample, as a careful user would write them in `jax.numpy`, for the peers."""

import functools
import itertools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def interpolate(x: Array, base: tuple[Any, ...], shift: Array, factor: Any) -> Array:
    """Samples `(N, *image, G, D)` at whole `base` plus `shift`, which is `(N, ..., G, K, rank)`.

    It gathers from float32: the gradient of a 16-bit gather is a scatter several times slower.
    """
    images, *size, groups, _ = x.shape
    x, shift = x.astype(jnp.float32), shift.astype(jnp.float32)
    image = jnp.arange(images).reshape(-1, *[1] * (shift.ndim - 2))
    group = jnp.arange(groups).reshape(*[1] * (shift.ndim - 3), -1, 1)
    floor = jnp.floor(shift)
    wholes, fractions = jnp.unstack(floor.astype(int), axis=-1), jnp.unstack(shift - floor, axis=-1)
    sides = [
        [(start + whole, 1 - fraction), (start + whole + 1, fraction)]
        for start, whole, fraction in zip(base, wholes, fractions, strict=True)
    ]
    terms = []
    for corner in itertools.product(*sides):
        indices, shares = zip(*corner, strict=True)
        near = [index.clip(0, length - 1) for index, length in zip(indices, size, strict=True)]
        inside = functools.reduce(operator.and_, map(operator.eq, indices, near))
        share = functools.reduce(operator.mul, shares) * factor * inside
        values = x.at[image, *near, group].get(mode="promise_in_bounds")
        terms.append(values * share[..., None])
    return sum(terms[1:], terms[0])


def window_samples(x: Array, offset: Array, mask: Array, size: int, stride: int) -> Array:
    """`(N, H, W, G, K, D)` in float32, for a square window that is padded by half its size."""
    places, taps = offset.shape[:3], size * size
    mask = mask.reshape(*places, -1, taps)
    _, row, column, _, tap = jnp.ogrid[:1, : places[1], : places[2], :1, :taps]
    base = row * stride + tap // size - size // 2, column * stride + tap % size - size // 2
    x = x.reshape(*x.shape[:3], mask.shape[3], -1)
    return interpolate(x, base, offset.reshape(*mask.shape, 2), mask)


def deform_conv(x: Array, offset: Array, kernel: Array, mask: Array, stride: int) -> Array:
    size, _, inputs, features = kernel.shape
    samples = window_samples(x, offset, mask, size, stride).astype(x.dtype)
    *places, offset_groups, taps, _ = samples.shape
    if (groups := x.shape[-1] // inputs) == 1:  # reorder the kernel, not the columns
        kernel = kernel.reshape(taps, offset_groups, -1, features).swapaxes(0, 1)
        return samples.reshape(*places, -1) @ kernel.reshape(-1, features)
    columns = samples.swapaxes(3, 4).reshape(*places, taps, groups, -1)
    kernel = kernel.reshape(taps, -1, groups, features // groups)
    return jnp.einsum("nhwkgc,kcgf->nhwgf", columns, kernel).reshape(*places, -1)


def deform_attention(
    value: Array, locations: Array, weights: Array, levels: tuple[tuple[int, int], ...]
) -> Array:
    terms, start = [], 0
    for i, (height, width) in enumerate(levels):
        x = value[:, start : start + height * width]
        x = x.reshape(len(x), height, width, *x.shape[2:])
        size = jnp.array([height, width], jnp.float32).reshape(1, 1, 1, 1, 2)
        positions = locations[:, :, :, i, :, ::-1] * size - 0.5
        terms.append(interpolate(x, (0, 0), positions, weights[:, :, :, i]).sum(3))
        start += height * width
    return sum(terms[1:], terms[0]).astype(value.dtype).reshape(*weights.shape[:2], -1)


def roi_align(
    maps: list[Array], boxes: Array, strides: tuple[int, ...], size: int, ratio: int, copy: bool
) -> Array:
    """With `aligned=False`, for boxes that lie in the image, and strides an octave apart.

    Static shapes leave no way to send each box to its own map, so it gathers from all, joined.
    Without a `copy` of that in memory, XLA finds the map anew for each number that it loads.
    """
    images, count, channels = *boxes.shape[:2], maps[0].shape[-1]
    pixels = jnp.concatenate([x.reshape(images, -1, channels) for x in maps], 1)
    pixels = (lax.optimization_barrier(pixels) if copy else pixels).astype(jnp.float32)
    x1, y1, x2, y2 = jnp.unstack(boxes[..., None, :], axis=-1)
    wanted_stride = jnp.sqrt((x2 - x1) * (y2 - y1)) * (16 / 224)
    level = sum((wanted_stride >= s for s in strides[1:]), jnp.zeros_like(x1, int))
    starts = itertools.accumulate((x.shape[1] * x.shape[2] for x in maps), initial=0)
    facts = [(s, *x.shape[1:3], start) for s, x, start in zip(strides, maps, starts, strict=False)]
    stride, height, width, start = jnp.unstack(jnp.array(facts)[level], axis=-1)
    shares = (jnp.arange(size * ratio).reshape(1, 1, -1) + 0.5) / (size * ratio)

    def neighbours(low: Array, high: Array, length: Array) -> list[tuple[Array, Array]]:
        position = (low + shares * jnp.maximum(high - low, stride)) / stride
        share = (position <= length) / ratio
        before, fraction = jnp.divmod(jnp.minimum(position, length - 1), 1)
        after = jnp.minimum(before + 1, length - 1)
        return [(before.astype(int), share * (1 - fraction)), (after.astype(int), share * fraction)]

    image, terms = jnp.arange(images).reshape(-1, 1, 1, 1), []
    sides = neighbours(y1, y2, height), neighbours(x1, x2, width)
    for (row, down), (column, across) in itertools.product(*sides):
        index = (start + row * width)[..., None] + column[..., None, :]
        values = pixels.at[image, index].get(mode="promise_in_bounds")
        terms.append(values * (down[..., None] * across[..., None, :])[..., None])
    samples = sum(terms[1:], terms[0]).reshape(images, count, size, ratio, size, ratio, channels)
    # As slices, so that the sum is elementwise, like the gathers before it.
    terms = [part for rows in jnp.unstack(samples, axis=3) for part in jnp.unstack(rows, axis=4)]
    return sum(terms[1:], terms[0]).astype(maps[0].dtype)
