"""Finds what the layers have sown among a model's intermediates."""

from typing import Any

import jax

from jaxdeform.points._locate import SamplingPoints

NAME = "sampling_points"


def collect(intermediates: Any) -> dict[str, SamplingPoints]:
    """The sampling points of every deformable layer in a forward pass.

    Args:
      intermediates: the second result of linen's `model.apply(..., mutable="intermediates")`, or of
        `nnx.capture(model, nnx.Intermediate)(...)`.

    Returns:
      An entry for each call, named by the layer's path, such as "stage3/conv". A layer's later
      calls end in "#1", "#2" and so on. Positions are `(..., *outputs, G, K, rank)`.

    Example:
      >>> model, x = nn.Sequential([jd.linen.DeformConv(4, (3, 3))]), jnp.ones((2, 8, 8, 1))
      >>> _, state = model.apply(model.init(jax.random.key(0), x), x, mutable="intermediates")
      >>> {name: points.positions.shape for name, points in jd.points.collect(state).items()}
      {'layers_0': (2, 8, 8, 1, 9, 2)}
    """
    found = {}
    for path, leaf in jax.tree.leaves_with_path(intermediates, _is_points):
        if _is_points(leaf):
            keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
            layer = "/".join(keys[keys[0] == "intermediates" : keys.index(NAME)])
            found[layer if keys[-1] == "0" else f"{layer}#{keys[-1]}"] = leaf
    if not found:
        raise ValueError(
            "intermediates holds no sampling points. Run a model that has deformable layers with "
            'model.apply(..., mutable="intermediates") or nnx.capture(model, nnx.Intermediate), '
            "and pass the second result."
        )
    return found


def _is_points(node: Any) -> bool:
    return isinstance(node, SamplingPoints)
