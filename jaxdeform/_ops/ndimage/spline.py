"""`map_coordinates` and `spline_filter` for checked arguments: what happens around the sampling."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._ops.ndimage.op import MapCoordinates
from jaxdeform._ops.ndimage.positions import Mode, SplineSampler
from jaxdeform._ops.ndimage.prefilter import prefilter
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, widen
from jaxdeform._runtime.sharding import replicated
from jaxdeform._sampling.labels import sample_labels
from jaxdeform._sampling.resample import add_fill
from jaxdeform._shapes.indexing import every
from jaxdeform._shapes.window import repeat

# The filter knows no flat extension, so SciPy first writes this much of one out on each side.
_FLAT_MARGIN = 12


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def map_coordinates(
    order: int,
    mode: Mode,
    filtered: bool,
    implementation: Implementation,
    x: Array,
    coordinates: Array | list[Array],
    cval: Array | None,
) -> Array:
    rank, margin = x.ndim, _FLAT_MARGIN * (filtered and mode in ("nearest", "grid-constant"))
    x = replicated(x)
    grid = _stacked(coordinates)
    shape, grid = grid.shape[1:], grid.reshape(rank, -1)
    outside = None
    if mode == "constant":
        pairs = zip(jnp.unstack(grid), x.shape, strict=True)
        outside = ~every(~((axis < 0) | (axis > size - 1)) for axis, size in pairs)
        grid = jnp.where(outside[None], lax.stop_gradient(grid), grid)
    sampler = SplineSampler.of(tuple(size + 2 * margin for size in x.shape), order, mode, margin)

    def sample(image: Array) -> Array:
        return call(MapCoordinates(sampler), implementation, 0, image, grid)[0]

    fill = jnp.zeros((), x.dtype) if cval is None else cval
    if order == 0 and not jnp.issubdtype(x.dtype, jnp.inexact):  # float32 would round large ones
        fill = _as_dtype(fill, x.dtype)
        y = sample_labels(sample, x[..., None], fill)[..., 0]
    else:
        image = _as_channels(widen(_as_float(x)) if filtered else _as_float(x))
        fills = _as_channels(fill.astype(widen(_as_float(x)).dtype))
        if filtered:
            image = prefilter(_extend(image, margin, mode, fills), rank, order, mode)
        y = sample(image)
        if mode == "grid-constant" and cval is not None:
            y = add_fill(sampler, y, grid.T, fills, 0)
        y, fill = _from_channels(widen(y)), _from_channels(fills)
    return _as_dtype(y if outside is None else jnp.where(outside, fill, y), x.dtype).reshape(shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def spline_filter(order: int, mode: Mode, x: Array) -> Array:
    image = _as_channels(widen(_as_float(replicated(x))))
    return _from_channels(prefilter(image, x.ndim, order, mode))


def _stacked(coordinates: Array | list[Array]) -> Array:
    floats = jax.tree.map(lambda array: widen(_as_float(replicated(array))), coordinates)
    return jnp.stack(jnp.broadcast_arrays(*floats)) if isinstance(floats, list) else floats


def _extend(image: Array, margin: int, mode: Mode, fills: Array) -> Array:
    if margin and mode == "grid-constant":
        # JAX cannot differentiate `pad` to its value alone.
        pads = [(margin, margin)] * (image.ndim - 1) + [(0, 0)]
        inside = jnp.pad(jnp.ones(image.shape, bool), pads)
        return jnp.where(inside, jnp.pad(image, pads), lax.broadcast_to_rank(fills, image.ndim))
    for axis in range(image.ndim - 1 if margin else 0):
        image = repeat(image, axis, (margin, margin), "edge")
    return image


def _as_float(array: Array) -> Array:
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def _as_channels(array: Array) -> Array:
    return jnp.stack([array.real, array.imag], -1) if jnp.iscomplexobj(array) else array[..., None]


def _from_channels(array: Array) -> Array:
    channels = jnp.unstack(array, axis=-1)
    return lax.complex(*channels) if len(channels) == 2 else channels[0]


def _as_dtype(array: Array, dtype: jnp.dtype) -> Array:
    """Integers round halves away from zero, and stop at their limits, as in SciPy."""
    if jnp.issubdtype(dtype, jnp.inexact) or array.dtype == dtype:
        return array.astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return jnp.clip(lax.round(jnp.nan_to_num(_as_float(array))), float(low), float(high)).astype(
        dtype
    )
