"""Slowing the offsets down, and following optical flow."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain
from jaxdeform._shapes.window import window_size

# linen numbers the layers of a list as `offset_0`. A path that ends in `offset/value` is no
# sublayer's: it leads into the box around one parameter.
_PREDICTOR = re.compile(r"(^|/)(offset|offset_mask|offset_fc|sampling_offsets)(_\d+)*/(?!value$)")


def scale_offset_updates(factor: float) -> optax.GradientTransformation:
    """An optax transformation that multiplies the offset predictors' updates by `factor`.

    Chain it after the optimiser: Adam undoes any scaling that comes before it. A predictor is a
    sublayer named `offset`, `offset_mask`, `offset_fc` or `sampling_offsets`, with every parameter
    inside it, so it may be a stack of layers. In `DeformConv` and `DCNv4` it predicts the mask too.

    Example:
      >>> optimizer = optax.chain(optax.adam(1.0), jd.training.scale_offset_updates(0.1))
      >>> ones = {"bias": jnp.ones(1), "offset": {"bias": jnp.ones(1)}}
      >>> updates, _ = optimizer.update(ones, optimizer.init(ones))
      >>> jax.tree.map(lambda update: round(update.item(), 3), updates)
      {'bias': -1.0, 'offset': {'bias': -0.1}}
    """
    if callable(factor):
        raise TypeError("factor must be a number. For a schedule, use optax.inject_hyperparams.")

    def is_predictor(path: jax.tree_util.KeyPath) -> bool:
        return bool(_PREDICTOR.search(jax.tree_util.keystr(path, simple=True, separator="/")))

    def init(params: optax.Params) -> optax.OptState:
        if not any(is_predictor(path) for path, _ in jax.tree.leaves_with_path(params)):
            raise ValueError(
                "scale_offset_updates found no offset predictor among the parameters: no sublayer "
                "is named offset, offset_mask, offset_fc or sampling_offsets."
            )
        return optax.EmptyState()

    def update(updates: optax.Updates, state: optax.OptState, params: Any = None) -> Any:
        scaled = jax.tree.map_with_path(lambda p, u: u * factor if is_predictor(p) else u, updates)
        return scaled, state

    return optax.GradientTransformation(init, update)


def flow_to_offset(flow: ArrayLike, kernel_size: Sequence[int], offset_groups: int = 1) -> Array:
    """Optical flow as the `base_offset` of a `DeformConv`, or the `offset` of `deform_conv`.

    Args:
      flow: `(..., *out, rank)`, as (dx, dy) or (dx, dy, dz) in pixels of the layer's input, from
        each output to where it is to read. That is the order of RAFT, SPyNet and `flow_warp`.
      kernel_size: the layer's window, of `K` taps.
      offset_groups: the layer's `G`.

    Returns:
      `(..., *out, G * K * rank)`, which moves every tap by the flow.

    Example:
      >>> jd.training.flow_to_offset(jnp.array([[[3.0, 1.0]]]), (1, 2)).tolist()
      [[[1.0, 3.0, 1.0, 3.0]]]
    """
    flow = checks.floating("flow", flow)
    size, offset_groups = window_size("kernel_size", plain(kernel_size)), plain(offset_groups)
    checks.positive("offset_groups", offset_groups)
    rank = len(size)
    if flow.ndim <= rank or flow.shape[-1] != rank:
        hint = checks.channels_first(flow.shape[-rank - 1 : -rank] == (rank,))
        raise ValueError(
            f"flow must end in {rank} spatial axes and {rank} components, but its shape is "
            f"{flow.shape}.{hint}"
        )
    return jnp.tile(flow[..., ::-1], offset_groups * math.prod(size))
