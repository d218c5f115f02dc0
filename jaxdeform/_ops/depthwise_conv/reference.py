"""Depthwise convolution in XLA: a grouped convolution, with exact float32 products."""

from typing import Literal

import jax
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxdeform._runtime.op import add_bias, widen
from jaxdeform._shapes.window import Window

Activation = Literal["silu", "relu"] | None
ACTIVATIONS = {None: lambda z: z, "silu": jax.nn.silu, "relu": jax.nn.relu}


def activate(activation: Activation, sums: Array, bias: Array | None = None) -> Array:
    return ACTIVATIONS[activation](add_bias(sums, bias))


def depthwise_conv(window: Window, x: Array, kernel: Array) -> Array:
    """The sums, in float32 at least."""
    axes = "DHW"[-window.rank :]
    padding = window.padding
    if any(is_symbolic_dim(pad) for pads in padding for pad in pads):  # which `lax.conv` refuses
        x = lax.pad(x, x.dtype.type(0), [(*pads, 0) for pads in (*padding, (0, 0))])
        padding = ((0, 0),) * window.rank
    (y,) = lax.conv_general_dilated(
        widen(x)[None],
        widen(kernel),
        window.strides,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1],
        precision=lax.Precision.HIGHEST,
    )
    return y
