"""Records what a release promises: its signatures, and its layers' parameters and results.

Run it on the code of a release, and never on later code:

    git worktree add ../release 0f31be8
    PYTHONPATH=../release python tests/layers/release/record.py

It replaces the signatures, which only grow, and adds the arrays of the cases that are new. The
signatures come from 0.2.0, commit 0f31be8. So do the arrays of `DeformRoIPool`, and of
`DepthwiseConv` with an activation. All others come from the first release, commit e485ab6.
"""

import inspect
import json
import pathlib

import jax
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import jaxdeform as jd

SIGNATURES = pathlib.Path(__file__).with_name("signatures.json")
ARRAYS = pathlib.Path(__file__).with_name("layers.npz")

SIZES = {"in_features": 2, "out_features": 4}
BLOCK = {"kernel_size": (3, 1), "group": 2}
EXTRAS = {"dw_kernel_size": (1, 3), "center_feature_scale": True, "remove_center": True}
HEADS = {"num_heads": 2, "num_levels": 2, "num_points": (2, 1)}
BINS = {"output_size": (2, 3), "spatial_scale": 3.0, "hidden_features": 6}
IMAGE = {"x": (1, 4, 3, 2)}
# For each case: NNX's channel counts, the fields of both twins, and the shapes of a call's arrays.
LAYERS = {
    "DeformConv": (
        SIZES | {"guide_features": 1},
        {"kernel_size": (2, 2), "feature_group_count": 2, "offset_groups": 2, "max_offset": 2.0},
        IMAGE | {"guide": (1, 4, 3, 1), "base_offset": (16,)},
    ),
    "DeformConv, bare": (
        SIZES,
        {"kernel_size": (3,), "strides": 2, "modulated": False, "use_bias": False},
        IMAGE,
    ),
    "DCNv3": (SIZES, BLOCK | EXTRAS, IMAGE),
    "DCNv3, bare": (SIZES, BLOCK, IMAGE),
    "DCNv4": (SIZES, BLOCK | EXTRAS, IMAGE),
    "DCNv4, no output bias": (SIZES, BLOCK | {"output_bias": False}, IMAGE),
    "DCNv4, bare": (SIZES | {"out_features": 2}, BLOCK | {"without_pointwise": True}, IMAGE),
    "DeformAttention": (
        SIZES | {"value_features": 3},
        HEADS,
        {"query": (1, 3, 2), "reference": (1, 3, 2, 2), "value": (1, 8, 3)},
    ),
    "DeformAttention, bare": (
        SIZES | {"value_features": 4},
        HEADS | {"use_value_proj": False, "use_output_proj": False},
        {"query": (1, 3, 2), "reference": (1, 3, 1, 4), "value": (1, 8, 4)},
    ),
    "DepthwiseConv": ({"in_features": 2}, {"kernel_size": (3, 2), "channel_multiplier": 2}, IMAGE),
    "DepthwiseConv, bare": ({"in_features": 2}, {"kernel_size": (3,), "use_bias": False}, IMAGE),
    "Normalize": ({"in_features": 2}, {"use_scale": True}, IMAGE),
    "Normalize, shared": ({"in_features": 2}, {"use_scale": True, "channel_shared": True}, IMAGE),
    "Normalize, bare": ({}, {}, IMAGE),
    "UpsampleNearest": ({}, {"factor": (1, 2)}, IMAGE),
    "BlockExpand": ({}, {"block": (2, 2), "strides": 2}, IMAGE),
    "DeformRoIPool": ({"in_features": 2}, BINS, IMAGE | {"boxes": (1, 3, 4)}),
    "DeformRoIPool, bare": (
        {"in_features": 2},
        BINS | {"modulated": False, "sampling_ratio": 2, "offset_scale": 0.5},
        IMAGE | {"boxes": (1, 3, 4)},
    ),
    "DepthwiseConv, silu": ({"in_features": 2}, {"kernel_size": (3,), "activation": "silu"}, IMAGE),
}


def signatures():
    """For each public name, its parameters in order, each as "name, kind[, default]"."""
    found = {}
    for module in (jd, jd.linen, jd.nnx, jd.convert, jd.training, jd.points):
        for name in module.__all__:
            public, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(public.__init__ if inspect.isclass(public) else public)
            if module in (jd.linen, jd.nnx):
                found[f"{path}.__call__"] = _parameters(public.__call__)
    return found


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        ", ".join([p.name, p.kind.name.lower(), *_default(p)])
        for p in parameters
        if p.name not in ("self", "parent", "name")  # linen puts its own two after any field
    ]


def _default(parameter):
    if parameter.default is parameter.empty:
        return []
    if inspect.isclass(parameter.default):
        return [parameter.default.__name__]
    # What an initialiser gives is among the stored arrays.
    return ["an initialiser" if callable(parameter.default) else repr(parameter.default)]


def linen_layer(case):
    sizes, fields, _ = LAYERS[case]
    features = [sizes["out_features"]] if "out_features" in sizes else []
    return getattr(jd.linen, case.split(",")[0])(*features, **fields)


def nnx_layer(case):
    sizes, fields, _ = LAYERS[case]
    rngs = {"rngs": nnx.Rngs(0)} if sizes else {}
    return getattr(jd.nnx, case.split(",")[0])(**sizes, **fields, **rngs)


def _arguments(inputs):
    return inputs | ({"level_shapes": ((2, 3), (1, 2))} if "query" in inputs else {})


def linen_start(case, inputs):
    variables = linen_layer(case).init(jax.random.key(0), **_arguments(inputs))
    return flatten_dict(variables.get("params", {}), sep="/")


def nnx_start(case):
    return flatten_dict(nnx.to_pure_dict(nnx.state(nnx_layer(case))), sep="/")


def linen_output(case, params, inputs):
    variables = {"params": unflatten_dict(params, sep="/")}
    return linen_layer(case).apply(variables, **_arguments(inputs))


def nnx_output(case, params, inputs):
    layer = nnx_layer(case)
    nnx.update(layer, unflatten_dict(params, sep="/"))
    return layer(**_arguments(inputs))


def record():
    jax.config.update("jax_default_matmul_precision", "highest")
    SIGNATURES.write_text(json.dumps(signatures(), indent=1) + "\n")
    with np.load(ARRAYS) as stored:
        random, arrays = np.random.default_rng(0), unflatten_dict(dict(stored), sep=":")
    for case, (_, _, shapes) in LAYERS.items():
        if case in arrays:
            continue
        inputs = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
        if "boxes" in inputs:  # whose second corner must lie beyond the first
            inputs["boxes"] = inputs["boxes"] / 2 + np.float32([0, 0, 0.5, 0.5])
        start = linen_start(case, inputs)
        params = {name: random.random(a.shape, np.float32) - 0.5 for name, a in start.items()}
        arrays[case] = {
            "inputs": inputs,
            "params": params,
            "start": {"linen": start, "nnx": nnx_start(case)},
            "output": {
                "linen": linen_output(case, params, inputs),
                "nnx": nnx_output(case, params, inputs),
            },
        }
    np.savez_compressed(ARRAYS, **flatten_dict(arrays, sep=":"))


if __name__ == "__main__":
    record()
