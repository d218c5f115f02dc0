"""Starting from a plain convolution, slowing the offsets down, and following optical flow."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdeform import linen
from jaxdeform._layers.shapes import parameter_shapes
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain
from jaxdeform._shapes.window import window_size
from jaxdeform.convert import to_nnx

if TYPE_CHECKING:
    from flax import nnx

_CONV_FIELDS = (
    *("strides", "padding", "kernel_dilation", "feature_group_count", "use_bias"),
    *("dtype", "param_dtype", "precision"),
)
_PREDICTOR = re.compile(r"(^|/)(offset|offset_mask|sampling_offsets)/(kernel|bias)(/|$)")


def make_deformable(
    conv: "nn.Conv | nnx.Conv", variables: Mapping[str, Any] | None = None, **fields: Any
) -> Any:
    """A `DeformConv` that gives the same output as a trained Flax `Conv`, until it is trained.

    Args:
      conv: a linen or NNX convolution, from `(..., *image, C)` to `(..., *out, F)`.
      variables: a linen convolution's `{"params": ...}`.
      **fields: those that `Conv` lacks, such as `offset_groups`. A fresh mask is `mask_scale / 2`,
        so with another scale than 2 the kernel is divided by that.

    Returns:
      For linen, the layer and its variables. For NNX, the layer.

    Example:
      >>> conv, x = nnx.Conv(4, 8, (3, 3), 2, rngs=nnx.Rngs(0)), jnp.ones((1, 6, 6, 4))
      >>> layer = jd.training.make_deformable(conv, offset_groups=2)
      >>> bool(jnp.allclose(layer(x), conv(x), atol=1e-2))
      True
    """
    nnx = sys.modules.get("flax.nnx")  # whoever holds an NNX layer has imported it
    if nnx and isinstance(conv, nnx.Conv) and variables is None:
        params = nnx.to_pure_dict(nnx.state(conv, nnx.Param))
        return to_nnx(*_deformable(conv, conv.out_features, params, fields))
    if isinstance(conv, nn.Conv) and variables is not None and "params" in variables:
        return _deformable(conv, conv.features, nn.unbox(variables["params"]), fields)
    raise TypeError(
        'make_deformable takes an NNX Conv alone, or a linen Conv and its {"params": ...}, '
        f"but got {type(conv)} and {'no variables' if variables is None else list(variables)}."
    )


def _deformable(
    conv: Any, features: int, params: Mapping[str, Any], fields: dict[str, Any]
) -> tuple[linen.DeformConv, dict[str, Any]]:
    lacking = {
        "input_dilation": any(step != 1 for step in jax.tree.leaves(plain(conv.input_dilation))),
        "mask": conv.mask is not None,
        "conv_general_dilated": conv.conv_general_dilated not in (None, lax.conv_general_dilated),
    }
    if used := [name for name in lacking if lacking[name]]:
        raise ValueError(f"conv sets {' and '.join(used)}, which DeformConv does not have.")
    size = plain(conv.kernel_size)
    size = size if isinstance(size, Sequence) else (size,)
    shared = {name: getattr(conv, name) for name in _CONV_FIELDS}
    layer = linen.DeformConv(features, size, **shared, **fields)
    kernel = params["kernel"]
    channels = kernel.shape[-2] * layer.feature_group_count
    shapes = parameter_shapes(layer, channels, features, channels)["offset"]
    offset = {name: jnp.zeros(shape, layer.param_dtype) for name, shape in shapes.items()}
    kernel = kernel / (layer.mask_scale / 2) if layer.modulated else kernel
    return layer, {"params": {**params, "kernel": kernel, "offset": offset}}


def scale_offset_updates(factor: float) -> optax.GradientTransformation:
    """An optax transformation that multiplies the offset predictors' updates by `factor`.

    Chain it after the optimiser: Adam undoes any scaling that comes before it. A predictor is the
    `kernel` and `bias`, of any shape, of a sublayer named `offset`, `offset_mask` or
    `sampling_offsets`. In `DeformConv` and `DCNv4` those predict the mask too.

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
                "is named offset, offset_mask or sampling_offsets."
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
