"""A whole model's weights, from a PyTorch state dict."""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jax import Array

from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import plain
from jaxdeform.convert._hints import hints
from jaxdeform.convert._linen_model import LinenModel
from jaxdeform.convert._mismatches import Mismatches, describe, few
from jaxdeform.convert._model import Module, Variable
from jaxdeform.convert._plan import Plan
from jaxdeform.convert._reader import Reader
from jaxdeform.convert._rename import Rename
from jaxdeform.convert._sources import SOURCES, SourceName
from jaxdeform.convert._state_dict import StateDict

if TYPE_CHECKING:
    from flax import nnx


def load(
    model: "nnx.Module",
    state_dict: Mapping[str, Any],
    *,
    source: SourceName | None = None,
    rename: Rename = None,
    strict: bool = True,
    mask_scale: float | None = None,
    allow_same_padding: bool = False,
) -> Mismatches:
    """Fills an NNX model, in place, from a PyTorch state dict whose modules have the same names.

    It knows our layers, and Flax's convolutions, linear layers, attention, embeddings and norms.
    Any other variable is copied as it is from the key of its own name. Values take the dtype and
    the sharding of the variables. Fields such as strides and epsilon stay as the model has them:
    where a `DeformConv` has another `mask_scale` than its source, its kernel is scaled to match.
    A weight that is stored by torch's `weight_norm` is folded into one array.

    Args:
      model: an NNX module. It may come from `nnx.eval_shape`, and then its random streams get
        fixed keys, which `nnx.reseed` can change.
      state_dict: names, and arrays or tensors in torch's layouts, such as `(F, C, *window)`.
      source: as in `from_torch`, for the layers of its kind. By default each layer's keys tell.
      rename: a function from a key to its new name, or a mapping that replaces whole names within
        keys, such as `{"backbone.body": "backbone", "module": ""}`. `"^model"` matches only at the
        start of a key. None drops the key. A tuple of names splits its rows into equal parts, as
        in `{"qkv": ("query", "key", "value")}`.
      strict: whether every variable must be filled, and every key used. If not, what fits is
        loaded, and a misshapen key is a warning.
      mask_scale: the original's mask is `mask_scale * sigmoid`. It is for a `DeformConv` whose
        predictor is renamed to `offset`, and is needed if that layer has the default scale.
      allow_same_padding: whether to fill a convolution whose `"SAME"` is no padding that torch
        has, as at stride 2. That is right for weights that came from TensorFlow.

    Returns:
      A named tuple of the keys that were `missing`, `unused` and `misshapen`.

    Raises:
      ValueError: if keys do not fit, if nothing would be loaded, or if part of the model would be
        left without values. After any error, the model is as it was.

    Example:
      >>> model = nnx.Sequential(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), nnx.relu)
      >>> state_dict = {"net.0.weight": jnp.array([[1.0, 2.0]]), "net.0.bias": jnp.array([3.0])}
      >>> jd.convert.load(model, state_dict, rename={"net": ""})
      Mismatches(missing=[], unused=[], misshapen={})
      >>> model(jnp.ones(2)).tolist()
      [6.0]
    """
    # Here, so that users of linen never import NNX.
    from jaxdeform.convert._nnx_model import NNXModel

    target, entries = NNXModel(model), StateDict(state_dict, rename)
    values, mismatches = _read(target.root, entries, source, strict, mask_scale, allow_same_padding)
    target.fill(values)
    return mismatches


def load_linen(
    init: Callable[[], Mapping[str, Any]],
    state_dict: Mapping[str, Any],
    *,
    source: SourceName | None = None,
    rename: Rename = None,
    strict: bool = True,
    mask_scale: float | None = None,
    allow_same_padding: bool = False,
) -> tuple[dict[str, Any], Mismatches]:
    """A linen model's variables, from a PyTorch state dict whose modules have the same names.

    It is `load` for linen, and knows the same layers. It fills `batch_stats` too. A module that is
    named `blocks_0`, as linen names the first of a list, is read from `blocks.0`.

    Args:
      init: returns the model's fresh variables, as `lambda: model.init(key, x)` does. It is traced
        for their shapes, and computes only those that are not loaded, such as a cache.
      state_dict: names, and arrays or tensors in torch's layouts, such as `(F, C, *window)`.
      source: it and the other options are as in `load`.

    Returns:
      The variables, with the tree, dtypes and partitioning metadata that `init` gives them. And a
      named tuple of the keys that were `missing`, `unused` and `misshapen`.

    Raises:
      ValueError: if keys do not fit, if nothing would be loaded, or if `nn.scan` or `nn.vmap`
        stacks a module's weights.

    Example:
      >>> model, x = nn.Sequential([nn.Dense(1), nn.relu]), jnp.ones(2)
      >>> state_dict = {"0.weight": jnp.array([[1.0, 2.0]]), "0.bias": jnp.array([3.0])}
      >>> variables, _ = jd.convert.load_linen(lambda: model.init(jax.random.key(0), x), state_dict)
      >>> model.apply(variables, x).tolist()
      [6.0]
    """
    entries, target = StateDict(state_dict, rename), LinenModel(init)
    values, mismatches = _read(target.root, entries, source, strict, mask_scale, allow_same_padding)
    return target.filled(values), mismatches


def _read(
    model: Module,
    state_dict: StateDict,
    source: SourceName | None,
    strict: bool,
    mask_scale: float | None,
    allow_same_padding: bool,
) -> tuple[dict[Variable, Array], Mismatches]:
    """The values of the variables that fit, or one error with all that is wrong."""
    strict = checks.flag("strict", strict)
    allow_same_padding = checks.flag("allow_same_padding", allow_same_padding)
    if source is not None:
        checks.one_of("source", source, list(SOURCES))
    if (mask_scale := plain(mask_scale)) is not None:
        checks.above_zero("mask_scale", mask_scale)
    plan, reader = Plan(model, state_dict, source, mask_scale), Reader(state_dict)
    values = {
        variable: value
        for variable, weights in plan.variables.items()
        if (value := reader.value(variable, weights)) is not None
    }
    for key, expected in plan.buffers.items():
        reader.check_buffer(key, expected)

    mismatches = reader.mismatches()
    errors = [*plan.refusals(allow_same_padding), *few(list(reader.errors))]
    loads_some = any(weight.entries for variable in values for weight in plan.variables[variable])
    if any(mismatches) and (strict or not loads_some):
        causes = hints(mismatches, state_dict, plan)
        errors = [*causes, *errors, *describe(mismatches, state_dict)]
    if errors:
        title = "state_dict does not fit the model, so nothing was loaded."
        raise ValueError("\n".join([title, *errors]))
    if mismatches.misshapen:
        lines = describe(Mismatches([], [], mismatches.misshapen), state_dict)
        warnings.warn("\n".join(["Some keys were not loaded.", *lines]), stacklevel=3)
    return values, mismatches
