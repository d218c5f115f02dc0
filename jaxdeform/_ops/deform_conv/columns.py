"""The route for any dtype and card: a kernel writes the columns, and XLA multiplies them.

x       (images, pixels, groups, depth)
points  (images, queries, groups, taps), each with an offset and a mask
y, dy   (images, queries, features)
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._ops.deform_conv.reference import Product
from jaxdeform._sampling import gather
from jaxdeform._sampling.gather import Gather
from jaxdeform._sampling.sampler import Sampler
from jaxdeform._sampling.samples import Points


def convolve(
    config: Gather, sampler: Sampler, product: Product, x: Array, points: Points, matrix: Array
) -> Array:
    columns = _by_group(product, gather.columns(config, sampler, x, points, product.layout))
    # In this order `einsum` makes rows of features. The other has XLA transpose them.
    return product.einsum("wrf,qwr->qwf", matrix, columns).reshape(*points.shape[:2], -1)


def gradients(
    config: Gather,
    sampler: Sampler,
    product: Product,
    x: Array,
    points: Points,
    kernel: Array,
    dy: Array,
    want_points: bool,
    want_kernel: bool,
    transposes_dy: bool,
) -> tuple[Points, Array | None, Array]:
    """Those of the points, the kernel and the columns."""
    dy, task = _by_group(product, dy), (config, sampler, x, points, product.layout)
    dcolumns = product.einsum("qwf,wrf->qwr", dy, product.matrix(kernel))
    dpoints, dkernel, columns = Points(None, None), None, None
    if want_points:
        dpoints, columns = gather.point_gradients(*task, dcolumns, with_columns=want_kernel)
    if want_kernel:
        columns = _by_group(product, gather.columns(*task) if columns is None else columns)
        if transposes_dy:  # in memory: XLA can choose no other layout for a flat array
            flat = lax.optimization_barrier(jnp.moveaxis(dy, 0, -1).ravel())
            dy = jnp.moveaxis(flat.reshape(*dy.shape[1:], -1), -1, 0)
        dmatrix = product.einsum("qwr,qwf->wrf", columns, dy, dtype=jnp.float32)
        (dkernel,) = jax.linear_transpose(product.matrix, kernel.astype(jnp.float32))(dmatrix)
    return dpoints, dkernel, dcolumns


def _by_group(product: Product, array: Array) -> Array:
    """`(images, queries, ...)` as `(all queries, weight groups, the rest)`."""
    return array.reshape(array.shape[0] * array.shape[1], product.weight_groups, -1)
