"""A layer and its weights, from a PyTorch state dict."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxdeform._layers.shapes import parameter_shapes
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain
from jaxdeform.convert._checkpoint import Checkpoint
from jaxdeform.convert._rename import Rename
from jaxdeform.convert._sources import SOURCES, SourceName
from jaxdeform.convert._sources.nearest import advice
from jaxdeform.convert._state_dict import StateDict
from jaxdeform.convert._weights import Weights, nested, qualified, standard


def from_torch(
    state_dict: Mapping[str, Any],
    source: SourceName,
    prefix: str = "",
    *,
    rename: Rename = None,
    **fields: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """A linen layer and its variables, from the weights of one PyTorch module.

    Shapes give the fields that they can, and `source` gives its mask scale, border and tap order.
    A checkpoint does not hold strides, dilation, `spatial_scale`, `sampling_ratio`, `offset_scale`
    or `method`: pass those that are not the layer's defaults. Padding defaults to
    `kernel_dilation * (size - 1) // 2` on both sides, and `output_size` to a square.

    Args:
      state_dict: names, and arrays or tensors in torch's layouts, such as `(F, C, *window)`.
      source: for a `DeformConv` in one to three dimensions, "mmcv" (also BasicSR), "dcnv2"
        (CenterNet), "birefnet", "detectron2" or "torchvision"; "dcnv3" or "dcnv4"; or
        "transformers", for the attention of Deformable DETR, RT-DETR, D-FINE and Mask2Former.
        "mmcv" also reads its `DeformRoIPoolPack`, plain or modulated, as a `DeformRoIPool`.
      prefix: the module's name within the state dict, such as "backbone.layer4.0.conv2".
      rename: changes the keys first, as in `load`. `prefix` refers to the new names.
      **fields: of the layer. They override what would be inferred.

    Returns:
      The layer, which takes channels last, and its variables, whose "params" are in its
      `param_dtype`. For NNX, pass both to `to_nnx`.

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
    checks.one_of("source", source, list(SOURCES))
    entries = StateDict(state_dict, rename)
    if prefix and not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, such as 'layer4.0', but it is {prefix!r}.")
    module, kinds = (prefix or "").removesuffix("."), SOURCES[source]
    kind = next((s for s in kinds if entries.has(qualified(module, s.mark))), kinds[0])
    flags = [name for name in fields if isinstance(getattr(kind.layer, name, None), bool)]
    fields = {name: plain(value) for name, value in fields.items()}
    fields |= {name: checks.flag(name, fields[name]) for name in flags}
    checkpoint = Checkpoint(entries, module, lambda: advice(entries, module, kind.layer, kind))
    layer, channels = kind.infer(checkpoint, fields)
    weights: Weights = {}
    for path, shape in flatten_dict(parameter_shapes(layer, *channels)).items():
        weights |= nested(".".join(path[:-1]), {path: standard(path[-1], shape)})
    weights = kind.arrange(layer, weights, checkpoint.has)
    arrays = {path: checkpoint.read(weight) for path, weight in weights.items()}
    checkpoint.check_all_read()
    params = {path: jnp.asarray(array, layer.param_dtype) for path, array in arrays.items()}
    return layer, {"params": unflatten_dict(params)}
