"""From a linen layer to its NNX twin."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxdeform import linen
from jaxdeform._shapes.indexing import Shape


def to_nnx(layer: nn.Module, variables: Mapping[str, Any]) -> Any:
    """The `jaxdeform.nnx` layer that has the fields and the weights of a `jaxdeform.linen` one.

    Args:
      layer: any layer of `jaxdeform.linen`.
      variables: its `{"params": ...}`, whose shapes give `in_features`.

    Example:
      >>> layer, x = jd.linen.DCNv3(features=8, group=2), jnp.ones((1, 5, 5, 6))
      >>> twin = jd.convert.to_nnx(layer, layer.init(jax.random.key(0), x))
      >>> twin.in_features, twin(x).shape
      (6, (1, 5, 5, 8))
    """
    # Here, so that users of linen never import NNX.
    from jaxdeform import nnx as twins
    from jaxdeform.nnx._flax import nnx

    name = type(layer).__name__
    if type(layer) is not getattr(linen, name, None):
        raise TypeError(f"layer must be one of jaxdeform.linen's, but it is a {type(layer)}.")
    if variables and "params" not in variables:
        raise ValueError(
            f'variables must be {{"params": ...}}, but its keys are {list(variables)}.'
        )
    params = jax.tree.map(jnp.asarray, nn.unbox(variables.get("params", {})))
    fields = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
    del fields["parent"], fields["name"]
    if "features" in fields:
        fields["out_features"] = fields.pop("features")
    try:
        fields |= _inputs(layer, _shapes(params))
    except KeyError as error:
        raise ValueError(f"variables lacks {name}'s parameter {error}.") from None

    def build() -> nnx.Module:
        rngs = {"rngs": nnx.Rngs(0)} if "param_dtype" in fields else {}
        return getattr(twins, name)(**fields, **rngs)

    graph, state = nnx.split(nnx.eval_shape(build))
    needed, given = _shapes(nnx.to_pure_dict(state)), _shapes(params)
    for key in sorted(needed | given):
        if needed.get(key) != given.get(key):
            raise ValueError(
                f"For {key!r} the layer needs {needed.get(key, 'nothing')}, but variables has "
                f"{given.get(key, 'nothing')}."
            )
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state)


def _shapes(params: Any) -> dict[str, Shape]:
    return {key: array.shape for key, array in flatten_dict(params, sep="/").items()}


def _inputs(layer: nn.Module, shapes: dict[str, Shape]) -> dict[str, int]:
    """The channel counts that linen takes from a call, and NNX as fields."""

    def of(sublayer: str) -> int:
        return shapes[f"{sublayer}/kernel"][-2]

    match layer:
        case linen.DeformConv():
            channels = shapes["kernel"][-2] * layer.feature_group_count
            return {"in_features": channels, "guide_features": of("offset")}
        case linen.DCNv3():
            return {"in_features": of("input_proj")}
        case linen.DCNv4():
            return {"in_features": of("offset_mask")}
        case linen.DeformAttention():
            value = of("value_proj") if layer.use_value_proj else layer.features
            return {"in_features": of("sampling_offsets"), "value_features": value}
        case linen.DeformRoIPool():
            return {"in_features": of("offset_fc/fc1") // layer._bins()}
        case linen.DepthwiseConv():
            return {"in_features": shapes["kernel"][-1] // layer.channel_multiplier}
        case linen.Normalize(use_scale=True, channel_shared=False):
            return {"in_features": shapes["scale"][0]}
    return {}
