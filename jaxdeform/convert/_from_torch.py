"""A layer and its weights, from a PyTorch state dict."""

from collections.abc import Mapping
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain
from jaxdeform.convert._checkpoint import Checkpoint
from jaxdeform.convert._sources import READERS

Source = Literal["mmcv", "dcnv2", "birefnet", "dcnv3", "dcnv4", "transformers"]


def from_torch(
    state_dict: Mapping[str, Any], source: Source, prefix: str = "", **fields: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """A linen layer and its variables, from the weights of one PyTorch module.

    Shapes give the fields that they can, and `source` gives its mask scale, border and tap order.
    A checkpoint does not hold strides, dilation, `offset_scale` or `method`: pass those that are
    not the layer's defaults. Padding defaults to `kernel_dilation * (size - 1) // 2` on both sides.

    Args:
      state_dict: names, and arrays or tensors in torch's layouts, such as `(F, C, *window)`.
      source: for a `DeformConv`, "mmcv" (also BasicSR), "dcnv2" (CenterNet) or "birefnet"; "dcnv3"
        or "dcnv4"; or "transformers", for the attention of Deformable DETR, RT-DETR and D-FINE.
      prefix: the module's name within the state dict, such as "backbone.layer4.0.conv2".
      **fields: of the layer. They override what would be inferred.

    Returns:
      The layer, which takes channels last, and `{"params": ...}` in its `param_dtype`. For NNX,
      pass both to `to_nnx`.

    Raises:
      ValueError: naming a key under `prefix` that is missing, left over, misshapen or not
        floating-point, or the fields that its shape leaves open.

    Example:
      >>> shapes = {"weight": (16, 8, 3, 3), "conv_offset.weight": (27, 8, 3, 3)}
      >>> shapes["conv_offset.bias"] = (27,)
      >>> state_dict = {f"neck.dcn.{name}": jnp.ones(shape) for name, shape in shapes.items()}
      >>> layer, variables = jd.convert.from_torch(state_dict, "mmcv", "neck.dcn", strides=2)
      >>> layer.apply(variables, jnp.ones((1, 10, 10, 8))).shape, layer.padding, layer.mask_scale
      ((1, 5, 5, 16), (1, 1), 1.0)
    """
    checks.one_of("source", source, list(READERS))
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            "state_dict must map names to arrays, as module.state_dict() does, but it is a "
            f"{type(state_dict).__name__}."
        )
    if prefix and not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, such as 'layer4.0', but it is {prefix!r}.")
    fields = {name: plain(value) for name, value in fields.items()}
    checkpoint = Checkpoint(state_dict, prefix)
    layer, params = READERS[source](checkpoint, fields)
    checkpoint.check_all_read()
    return layer, {"params": jax.tree.map(lambda a: jnp.asarray(a, layer.param_dtype), params)}
