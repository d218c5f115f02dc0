"""Depthwise convolution in XLA: a grouped convolution, with exact float32 products."""

from jax import Array, lax

from jaxdeform._runtime.op import widen
from jaxdeform._shapes.window import Window


def depthwise_conv(window: Window, x: Array, kernel: Array) -> Array:
    axes = "DHW"[-window.rank :]
    (y,) = lax.conv_general_dilated(
        widen(x)[None],
        widen(kernel),
        window.strides,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1],
        precision=lax.Precision.HIGHEST,
    )
    return y.astype(x.dtype)
