"""`depthwise_conv`: its documentation, and the checks of its arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.depthwise_conv.op import DepthwiseConv
from jaxdeform._ops.depthwise_conv.packing import first_taps
from jaxdeform._ops.depthwise_conv.reference import ACTIVATIONS, Activation
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, add_bias, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array
from jaxdeform._shapes.window import Padding, Steps, Window, padding_rule


def depthwise_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    implementation: Implementation = None,
    activation: Activation = None,
    segment_ids: ArrayLike | None = None,
) -> Array:
    """Correlates each channel with filters of its own, in 1-D, 2-D or 3-D.

    Args:
      x: `(..., *image, C)`, with any number of batch axes.
      kernel: `(*window, 1, C * m)`. Output channel `c * m + q` reads input channel `c`.
      bias: `(C * m,)`.
      strides: an int, or one for each axis.
      padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL" in 1-D, an int, or an int or
        (low, high) for each axis.
      kernel_dilation: an int, or one for each axis.
      implementation: "pallas", "xla", or None for the kernels wherever they run.
      activation: "silu", "relu" or None. It takes the float32 sum, after the bias.
      segment_ids: integers `(..., length)`, for rows that hold several sequences. Each run of equal
        ids is convolved as if it stood alone. It needs "CAUSAL" padding, and no stride.

    Returns:
      `(..., *out, C * m)`, in the promoted dtype of `x` and `kernel`.

    Example:
      >>> x = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])  # three pixels, two channels
      >>> jd.depthwise_conv(x, jnp.ones((2, 1, 2)), padding="CAUSAL").tolist()
      [[1.0, 10.0], [3.0, 30.0], [5.0, 50.0]]
      >>> kernel, bias = jnp.ones((2, 1, 2)), jnp.array([-4.0, -20.0])
      >>> jd.depthwise_conv(x, kernel, bias, padding="CAUSAL", activation="relu").tolist()
      [[0.0, 0.0], [0.0, 10.0], [1.0, 30.0]]
      >>> jd.depthwise_conv(x, kernel, padding="CAUSAL", segment_ids=jnp.array([0, 0, 1])).tolist()
      [[1.0, 10.0], [3.0, 30.0], [3.0, 30.0]]
    """
    x, kernel = checks.floating("x", x), checks.kernel(kernel)
    *size, inputs, features = kernel.shape
    batch, image, channels = checks.image(x, len(size))
    if inputs != 1 or features % channels:
        raise ValueError(
            f"kernel must be (*window, 1, a multiple of x's {channels} channels). Got x {x.shape}, "
            f"kernel {kernel.shape}.{checks.channels_first(x.shape[-len(size) - 1] == features)}"
            f"{checks.torch_kernel(x, kernel) if kernel.shape[1] == 1 else ''}"
        )
    window, x = Window.of(image, tuple(size), strides, padding, kernel_dilation).pad(x)
    checks.addressable("The output", (*batch, *window.output, features))
    check_activation(activation)
    ids = None if segment_ids is None else _check_segments(segment_ids, x, window, padding)
    op = DepthwiseConv(window, activation, packed=ids is not None)
    check_implementation(implementation)
    return _depthwise_conv(op, implementation, x, kernel, checks.bias(bias, features), ids)


def check_activation(value: Any) -> None:
    checks.one_of("activation", value, tuple(ACTIVATIONS))


def _check_segments(segment_ids: ArrayLike, x: Array, window: Window, padding: Padding) -> Array:
    if padding_rule(padding, window.rank) != "CAUSAL" or window.strides != (1,):
        raise ValueError(
            'segment_ids needs a 1-D kernel, padding="CAUSAL" and a stride of 1. Got a window of '
            f"{window.size}, padding={padding!r} and strides {window.strides}."
        )
    ids = as_array(segment_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"segment_ids must be an array of integers, but its dtype is {ids.dtype}.")
    if ids.shape != x.shape[:-1]:
        raise ValueError(
            f"segment_ids must have shape {x.shape[:-1]}, an id for each position of x {x.shape}, "
            f"but its shape is {ids.shape}."
        )
    return ids


@functools.partial(jax.jit, static_argnums=(0, 1))
def _depthwise_conv(
    op: DepthwiseConv,
    implementation: Implementation,
    x: Array,
    kernel: Array,
    bias: Array | None,
    segment_ids: Array | None,
) -> Array:
    dtype, batch_axes = jnp.result_type(x, kernel), x.ndim - kernel.ndim + 1
    taps = None if segment_ids is None else first_taps(op.window, segment_ids)
    operands = x.astype(dtype), kernel.astype(dtype), taps
    if op.activation and bias is not None:
        bias = bias.astype(jnp.promote_types(dtype, jnp.float32))
        return call(op, implementation, batch_axes, *operands, bias)[0]
    # With no activation the op stays linear, and XLA fuses the bias into whatever comes next.
    return add_bias(call(op, implementation, batch_axes, *operands)[0], bias)
