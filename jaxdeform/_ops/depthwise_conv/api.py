"""`depthwise_conv`: its documentation, and the checks of its arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.depthwise_conv.op import DepthwiseConv
from jaxdeform._ops.depthwise_conv.reference import ACTIVATIONS, Activation
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, add_bias, check_implementation
from jaxdeform._shapes import checks
from jaxdeform._shapes.window import Padding, Steps, Window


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

    Returns:
      `(..., *out, C * m)`, in the promoted dtype of `x` and `kernel`.

    Example:
      >>> x = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])  # three pixels, two channels
      >>> jd.depthwise_conv(x, jnp.ones((2, 1, 2)), padding="CAUSAL").tolist()
      [[1.0, 10.0], [3.0, 30.0], [5.0, 50.0]]
      >>> kernel, bias = jnp.ones((2, 1, 2)), jnp.array([-4.0, -20.0])
      >>> jd.depthwise_conv(x, kernel, bias, padding="CAUSAL", activation="relu").tolist()
      [[0.0, 0.0], [0.0, 10.0], [1.0, 30.0]]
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
    op = DepthwiseConv(window, activation)
    check_implementation(implementation)
    return _depthwise_conv(op, implementation, x, kernel, checks.bias(bias, features))


def check_activation(value: Any) -> None:
    checks.one_of("activation", value, tuple(ACTIVATIONS))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _depthwise_conv(
    op: DepthwiseConv, implementation: Implementation, x: Array, kernel: Array, bias: Array | None
) -> Array:
    dtype, batch_axes = jnp.result_type(x, kernel), x.ndim - kernel.ndim + 1
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    if op.activation and bias is not None:
        bias = bias.astype(jnp.promote_types(dtype, jnp.float32))
        return call(op, implementation, batch_axes, x, kernel, bias)[0]
    # With no activation the op stays linear, and XLA fuses the bias into whatever comes next.
    return add_bias(call(op, implementation, batch_axes, x, kernel)[0], bias)
