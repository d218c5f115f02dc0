"""Starting from a plain convolution, or from a whole model of them."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax import lax

from jaxdeform import linen
from jaxdeform._layers.base import Layer
from jaxdeform._layers.shapes import parameter_shapes
from jaxdeform._shapes.forms import plain
from jaxdeform.convert import to_nnx

if TYPE_CHECKING:
    from flax import nnx

Where = Callable[[tuple[Any, ...], "nnx.Conv"], bool]

_CONV_FIELDS = (
    *("strides", "padding", "kernel_dilation", "feature_group_count", "use_bias"),
    *("dtype", "param_dtype", "precision"),
)


def make_deformable(
    conv: "nn.Conv | nnx.Module",
    variables: Mapping[str, Any] | None = None,
    *,
    where: Where | None = None,
    **fields: Any,
) -> Any:
    """A `DeformConv` that gives the same output as a trained Flax `Conv`, until it is trained.

    Args:
      conv: a linen or NNX convolution, from `(..., *image, C)` to `(..., *out, F)`. Or a whole NNX
        model, which is left as it is.
      variables: a linen convolution's `{"params": ...}`.
      where: picks a model's convolutions by `where(path, conv)`, with a path as NNX gives it, such
        as `("layer3", 0, "conv2")`. By default, all those with more than one tap. The predictors
        inside our own layers are never picked.
      **fields: those that `Conv` lacks, such as `offset_groups`. A fresh mask is `mask_scale / 2`,
        so with another scale than 2 the kernel is divided by that.

    Returns:
      For linen, the layer and its variables. For NNX, the layer, or a copy of the model.

    Raises:
      ValueError: if the output would change, as it would for a subclass with its own `__call__`.

    Example:
      >>> conv, x = nnx.Conv(4, 8, (3, 3), 2, rngs=nnx.Rngs(0)), jnp.ones((1, 6, 6, 4))
      >>> layer = jd.training.make_deformable(conv, offset_groups=2)
      >>> bool(jnp.allclose(layer(x), conv(x), atol=1e-2))
      True
      >>> model = nnx.Sequential(conv, nnx.Conv(8, 8, (3, 3), rngs=nnx.Rngs(1)))
      >>> model = jd.training.make_deformable(model, where=lambda path, conv: path[-1] == 1)
      >>> [type(layer).__name__ for layer in model.layers]
      ['Conv', 'DeformConv']
    """
    nnx = sys.modules.get("flax.nnx")  # whoever holds an NNX layer has imported it
    if nnx and isinstance(conv, nnx.Module) and variables is None:
        if isinstance(conv, nnx.Conv) and where is None:
            return _nnx_layer(nnx.clone(conv), fields, set())
        return _nnx_model(conv, _has_taps if where is None else where, fields)
    if where is not None:
        raise TypeError(f"where is for an NNX model, without variables, but got {type(conv)}.")
    if isinstance(conv, nn.Conv) and variables is not None and "params" in variables:
        params = nn.unbox(variables["params"])
        _check_plain(conv, nn.Conv, promote_dtype, params)
        return _deformable(conv, conv.features, params, fields)
    raise TypeError(
        'make_deformable takes an NNX Conv or model alone, or a linen Conv and its {"params": ...},'
        f" but got {type(conv)} and {'no variables' if variables is None else list(variables)}."
    )


def _has_taps(path: tuple[Any, ...], conv: "nnx.Conv") -> bool:
    return math.prod(conv.kernel_size) > 1


def _nnx_model(model: "nnx.Module", where: Where, fields: dict[str, Any]) -> "nnx.Module":
    from jaxdeform.nnx._flax import nnx

    if not callable(where):
        raise TypeError(f"where must be a function of (path, conv), but it is {where!r}.")
    model = nnx.clone(model)
    modules = list(nnx.iter_modules(model))
    ours = {id(m) for _, own in modules if isinstance(own, Layer) for _, m in nnx.iter_modules(own)}
    convs = {path: m for path, m in modules if isinstance(m, nnx.Conv) and id(m) not in ours}
    picked = {path: conv for path, conv in convs.items() if where(path, conv)}
    if not picked:
        raise ValueError(
            f"where picks none of the model's {len(convs)} convolutions. The first paths are "
            f"{list(convs)[:8]}."
        )
    others = {id(v): path for path, m in modules if path not in picked for v in _variables(m)}
    layers: dict[int, Any] = {}
    scaled: set[int] = set()
    for path, conv in picked.items():
        try:
            layers[id(conv)] = _nnx_layer(conv, fields, scaled)
            if id(conv.kernel) in scaled and id(conv.kernel) in others:
                raise ValueError(
                    f"mask_scale would scale its kernel, which {others[id(conv.kernel)]} uses too. "
                    "Pick every convolution that shares it, or leave mask_scale at 2."
                )
        except ValueError as error:
            message = f"The convolution at {path} cannot be made deformable: {error}"
            raise ValueError(message) from error

    def is_module(node: Any) -> bool:
        return isinstance(node, nnx.Module)

    def swapped(value: Any) -> Any:
        return jax.tree.map(lambda node: layers.get(id(node), node), value, is_leaf=is_module)

    for _, module in modules:
        for name, value in list(vars(module).items()):
            if any(id(node) in layers for node in jax.tree.leaves(value, is_module)):
                setattr(module, name, swapped(value))
    return swapped(model)


def _variables(module: "nnx.Module") -> Iterator["nnx.Variable"]:
    """Those among its own attributes."""
    from jaxdeform.nnx._flax import nnx

    parts = jax.tree.leaves(vars(module), lambda node: isinstance(node, nnx.Module | nnx.Variable))
    return (part for part in parts if isinstance(part, nnx.Variable))


def _nnx_layer(conv: "nnx.Conv", fields: dict[str, Any], scaled: set[int]) -> Any:
    """It takes over the convolution's own variables, with their ties and their metadata.

    `scaled` has the id of each kernel that makes up for the mask already. A tied one comes twice.
    """
    from jaxdeform.nnx._flax import nnx

    params = nnx.to_pure_dict(nnx.state(conv, nnx.Param))
    _check_plain(conv, nnx.Conv, nnx.nn.dtypes.promote_dtype, params)
    if isinstance(params["kernel"], jax.ShapeDtypeStruct):
        raise ValueError("conv has only the shapes of its weights. Load their values first.")
    layer = to_nnx(*_deformable(conv, conv.out_features, params, fields))
    if layer.modulated and layer.mask_scale != 2 and id(conv.kernel) not in scaled:
        conv.kernel.set_value(layer.kernel[...])
        scaled.add(id(conv.kernel))
    layer.kernel = conv.kernel
    if conv.use_bias:
        layer.bias = conv.bias
    return layer


def _check_plain(conv: Any, base: type, promote: Any, params: Mapping[str, Any]) -> None:
    """Refuses what a `DeformConv` would drop. `base` and `promote` are linen's, or NNX's."""
    if overridden := _overridden(type(conv), base):
        raise ValueError(
            f"{type(conv).__name__} has a {overridden[0]} of its own, which a DeformConv would "
            "drop. Start from a plain Conv, and do the rest around the layer."
        )
    result = getattr(conv, "preferred_element_type", None)
    operands = jnp.dtype(conv.dtype or params["kernel"].dtype)
    lacking = {
        "input_dilation": any(step != 1 for step in jax.tree.leaves(plain(conv.input_dilation))),
        "mask": conv.mask is not None,
        "conv_general_dilated": conv.conv_general_dilated not in (None, lax.conv_general_dilated),
        "conv_general_dilated_cls": getattr(conv, "conv_general_dilated_cls", None) is not None,
        "promote_dtype": conv.promote_dtype is not promote,
        "preferred_element_type": result is not None and jnp.dtype(result) != operands,
    }
    if used := [name for name in lacking if lacking[name]]:
        raise ValueError(
            f"conv sets {' and '.join(used)}, which DeformConv does not have. Start from a Conv "
            "without that, or leave this one as it is."
        )


def _overridden(subclass: type, base: type) -> list[str]:
    """The methods and properties by which a subclass may compute something else than `base`."""
    fields = getattr(base, "__dataclass_fields__", ())
    return [
        name
        for cls in subclass.__mro__
        if cls not in base.__mro__
        for name, value in vars(cls).items()
        if hasattr(value, "__get__") and name not in fields
        if name in ("__call__", "kernel", "bias") or (name[0] != "_" and hasattr(base, name))
    ]


def _deformable(
    conv: Any, features: int, params: Mapping[str, Any], fields: dict[str, Any]
) -> tuple[linen.DeformConv, dict[str, Any]]:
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
