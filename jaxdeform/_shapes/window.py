"""Strides, padding, dilation and output size, for every op that slides a window."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.export import is_symbolic_dim

from jaxdeform._shapes.forms import is_int, is_size, plain
from jaxdeform._shapes.indexing import Shape, cdiv, split_index

Steps = int | Sequence[int] | None
Padding = str | int | Sequence[int | tuple[int, int]]
Pairs = tuple[tuple[int, int], ...]

# Both are far above real use, and keep every pixel's index, and a far offset, within an int32.
MOST_TAPS = 2**20
LONGEST_AXIS = 2**29

# Flax's paddings that repeat the image, and `jnp.pad`'s name for each.
REPEATING = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


@dataclasses.dataclass(frozen=True)
class Window:
    """A window of `size` taps that slides over an `image`. Every field has an entry an axis."""

    image: Shape
    size: Shape
    strides: Shape
    dilation: Shape
    padding: Pairs
    repeats: str | None = None  # the mode of `jnp.pad`, unless the padding is zeros

    @classmethod
    def of(
        cls,
        image: Shape,
        size: Shape,
        strides: Steps,
        padding: Padding,
        dilation: Steps,
        ceil_mode: bool = False,
    ) -> "Window":
        """Checks and expands options that are written as for `flax.linen.Conv`.

        `ceil_mode` pads each axis's end until there is a window, and the last reaches the edge.
        """
        strides = per_axis("strides", strides, len(size))
        dilation = per_axis("kernel_dilation", dilation, len(size))
        extent = _extent(size, dilation)
        rule = padding_rule(padding, len(size))
        pairs = list(_pairs(rule, image, extent, strides))
        for axis, (low, high) in enumerate(pairs if ceil_mode and rule != "SAME" else ()):
            spare = low + image[axis] + high - extent[axis]
            pairs[axis] = low, high + cdiv(max_dim(spare, 0), strides[axis]) * strides[axis] - spare
        repeats = REPEATING.get(rule) if isinstance(rule, str) else None
        window = cls(image, size, strides, dilation, tuple(pairs), repeats)
        axes = zip(image, window.padding, window.extent, strides, dilation, strict=True)
        reach = [
            n + abs(low) + abs(high) + e + s * (d + 1)
            for n, (low, high), e, s, d in axes
            if not is_symbolic_dim(n)
        ]
        if window.taps > MOST_TAPS or max(reach, default=0) > LONGEST_AXIS:
            raise ValueError(
                f"A window may have {MOST_TAPS:,} taps, and an axis {LONGEST_AXIS:,} pixels with "
                f"its padding, window and stride. Got image {image}, window {size}, strides "
                f"{strides}, padding {window.padding} and kernel_dilation {dilation}."
            )
        if 0 in window.output:
            raise ValueError(
                f"The window spans {extent} pixels, more than the image {image} with padding "
                f"{window.padding}. Add padding, or use a smaller window or kernel_dilation."
            )
        return window

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def extent(self) -> Shape:
        """The pixels from the first tap to the last."""
        return _extent(self.size, self.dilation)

    @property
    def centre(self) -> Shape:
        """The pixels from the first tap to the middle."""
        return tuple((extent - 1) // 2 for extent in self.extent)

    @property
    def output(self) -> Shape:
        axes = zip(self.image, self.padding, self.extent, self.strides, strict=True)
        # In the form of `lax.conv`'s, so that symbolic sizes compare equal to that.
        return tuple(
            max_dim((size + sum(pads) - extent) // step + 1, 0) for size, pads, extent, step in axes
        )

    @property
    def overlaps(self) -> bool:
        """Whether a pixel may come under several windows."""
        return any(self.covers(axis) > 1 and n != 1 for axis, n in enumerate(self.output))

    def pad(self, x: Array) -> tuple["Window", Array]:
        """Writes out padding that repeats the image, so that an op need know only zeros."""
        if not self.repeats:
            return self, x
        for axis, pads in enumerate(self.padding, start=x.ndim - self.rank - 1):
            x = repeat(x, axis, pads, self.repeats)
        image = x.shape[-self.rank - 1 : -1]
        return Window(image, self.size, self.strides, self.dilation, ((0, 0),) * self.rank), x

    def cropped(self) -> tuple["Window", tuple[slice, ...]]:
        """The same sums without the taps that only ever read padding, and which taps are left."""
        if any(map(is_symbolic_dim, self.image)):
            return self, (slice(None),) * self.rank
        taps, padding = [], []
        for axis, (low, high) in enumerate(self.padding):
            size, step = self.size[axis], self.dilation[axis]
            first = min(
                max(cdiv(-self.position(axis, self.output[axis] - 1, 0), step), 0), size - 1
            )
            end = min(max(cdiv(self.image[axis] + low, step), first + 1), size)
            taps.append(slice(first, end))
            padding.append((low - first * step, high - (size - end) * step))
        left = tuple(kept.stop - kept.start for kept in taps)
        return dataclasses.replace(self, size=left, padding=tuple(padding)), tuple(taps)

    def position(self, axis: int, output: Any, tap: Any) -> Any:
        """The pixel under a tap, along one axis."""
        return output * self.strides[axis] + tap * self.dilation[axis] - self.padding[axis][0]

    def covers(self, axis: int) -> int:
        """The most taps that one pixel comes under, along one axis."""
        return cdiv(self.size[axis], self._tap_period(axis))

    def cover(self, axis: int, pixel: Array, number: Any) -> tuple[Array, Array]:
        """The inverse of `position`: the `number`-th (output, tap) that reads a pixel.

        Outputs rise and taps fall with `number`, by the same steps for all pixels. Either may be
        out of range.
        """
        stride, dilation = self.strides[axis], self.dilation[axis]
        period, common = self._tap_period(axis), math.gcd(stride, dilation)
        # Whole strides keep what is divided from being negative.
        extra = cdiv(self.extent[axis] + abs(self.padding[axis][0]), stride) + dilation
        padded = pixel + (self.padding[axis][0] + extra * stride)
        steps, missed = split_index(padded, common)
        inverse = pow(dilation // common, -1, period)
        tap = split_index(split_index(steps, period)[1] * inverse, period)[1]
        output = split_index(padded - tap * dilation, stride)[0] - extra
        later = self.covers(axis) - 1 - number
        tap = jnp.where(missed == 0, tap + later * period, -1)
        return output - later * (dilation // common), tap

    def _tap_period(self, axis: int) -> int:
        return self.strides[axis] // math.gcd(self.strides[axis], self.dilation[axis])


def window_size(name: str, size: Sequence[int]) -> Shape:
    """Checks an argument whose length sets the number of spatial axes."""
    return per_axis(name, size, _rank(name, plain(size)))


def image_size(name: str, size: Sequence[int]) -> Shape:
    """`window_size`, but the sizes may be symbolic."""
    size = plain(size)
    rank = _rank(name, size)
    return tuple(size) if all(map(is_size, size)) else per_axis(name, size, rank)


def per_axis(name: str, value: Steps, rank: int) -> Shape:
    """A positive int for each axis, from one for all or a sequence. None means 1."""
    given = plain(value)
    values = given if isinstance(given, Sequence) else [1 if given is None else given] * rank
    if len(values) != rank or not all(is_int(v) and v > 0 for v in values):
        raise ValueError(
            f"{name} must be a positive int for each of {rank} spatial axes, but got {value!r}."
        )
    return tuple(int(v) for v in values)


def padding_rule(padding: Padding, rank: int) -> str | Pairs:
    """A rule's name in capitals, or a (low, high) pair for each axis."""
    names = "SAME", "VALID", *REPEATING, *["CAUSAL"] * (rank == 1)
    if isinstance(padding, str) and padding.upper() in names:
        return padding.upper()
    pads = plain(padding)
    pads = pads if isinstance(pads, Sequence) else [pads] * rank
    pairs = [pad if isinstance(pad, Sequence) else (pad, pad) for pad in pads]
    if len(pairs) != rank or not all(len(p) == 2 and all(map(is_int, p)) for p in pairs):
        raise ValueError(
            'padding must be "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL" (1-D only), an int, '
            f"or an int or a (low, high) pair for each of {rank} spatial axes, but got {padding!r}."
        )
    return tuple((int(low), int(high)) for low, high in pairs)


def repeat(x: Array, axis: int, pads: tuple[int, int], mode: str) -> Array:
    """`jnp.pad` along one axis, which by itself takes no symbolic size."""
    size = x.shape[axis]
    if not is_symbolic_dim(size):
        return jnp.pad(x, [pads if a == axis else (0, 0) for a in range(x.ndim)], mode)
    index = lax.iota(jnp.int32, size + sum(pads)) - pads[0]
    if mode != "edge":
        period = {"wrap": size, "reflect": max_dim(2 * size - 2, 1), "symmetric": 2 * size}[mode]
        index %= jnp.int32(period)
        index = jnp.where(index < jnp.int32(size), index, period - (mode == "symmetric") - index)
    return jnp.take(x, jnp.maximum(index, 0), axis, mode="clip")


def _rank(name: str, size: Any) -> int:
    if is_int(size):
        raise TypeError(
            f"{name} needs a size for each spatial axis, but got {size}. "
            f"Write ({size}, {size}) for 2-D, or ({size},) for 1-D."
        )
    if not isinstance(size, Sequence) or not 1 <= len(size) <= 3:
        raise ValueError(f"{name} must be a tuple of 1, 2 or 3 sizes, but got {size!r}.")
    return len(size)


def _extent(size: Shape, dilation: Shape) -> Shape:
    return tuple((taps - 1) * step + 1 for taps, step in zip(size, dilation, strict=True))


def _pairs(rule: str | Pairs, image: Shape, extent: Shape, strides: Shape) -> Pairs:
    if not isinstance(rule, str):
        return rule
    if rule == "CAUSAL":
        return ((extent[0] - 1, 0),)
    if rule in REPEATING:
        return tuple(((e - 1) // 2, e // 2) for e in extent)
    return plain(lax.padtype_to_pads(image, extent, strides, rule))
