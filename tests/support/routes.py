"""The kernels of each route, and how a test asks for one and sees that it got it."""

import dataclasses
import re

from jaxdeform._runtime.device import H100, default_device
from jaxdeform._runtime.op import Kernels
from jaxdeform._runtime.selections import configs

POSING_AS = []  # `--capability`, which `conftest.py` puts here

COLUMNS = {"gather_columns", "gather_gradients"}
SPLAT = {"gather_gradients"}  # which then writes the columns too
FUSED = {"fused_forward", "fused_backward", "sum_dots"}
FUSED_FORWARD = {"fused_forward", "gather_gradients"}
SUMS = {"sum_samples", "sum_gradients"}
SCATTER = {"rank_samples", "plan_bins", "place_samples", "sum_tiles"}
PARTS = {"join_parts"}  # where an image has enough samples to crowd a bin
IN_PARTS = SCATTER | PARTS
TO_MAPS = {"weigh_tiles", "sum_extra_boxes", "sum_boxes_on_tiles"}
ROI = {"pool_bins", "bin_gradients"} | TO_MAPS
DEPTHWISE = {"depthwise_correlate", "depthwise_kernel_gradient"}
DEPTHWISE_BOTH = {"depthwise_correlate", "depthwise_both_gradients"}
DEPTHWISE_FUSED = {"depthwise_correlate", "depthwise_fused_backward"}
DEPTHWISE_BANDED = {"depthwise_on_tensor_cores"}
SHORT_ROWS = {"finish_rows"}
LONG_ROWS = {"sum_row_segments", "finish_rows"}
BOXES = {"copy_to_boxes", "sum_boxes"}
STRIPS = {"scale_strips"}
NMS = {"mark_overlaps", "keep_boxes"}
ASSIGN = {"find_paths"}
BLOCKS = {"expand_blocks", "shrink_blocks"}


def card_under_test():
    """The one at hand, or an H100 if there is none, posing as `--capability` if that is given."""
    return default_device().posing_as(POSING_AS[0]) if POSING_AS else default_device()


def on(implementation, route):
    """What a test that runs on both implementations expects."""
    return set() if implementation == "xla" else route


def selected(function, arrays, device=H100, route=None):
    """The `Config` that `function(**arrays)` gets on a card."""
    kernels = Kernels(device, route)
    (config,) = configs(device, lambda arrays: function(**arrays, implementation=kernels), arrays)
    return config


def to_image(function, arrays):
    """The kernels of the route that `select` names for the image's gradient, where any will do."""
    return image_kernels(selected(function, arrays, card_under_test()))


def image_kernels(whole_config):
    return SCATTER | PARTS if whole_config.scatter.listing.most_parts else SCATTER


def changed(function, arrays, **fields):
    """An `implementation` with the selected `Config`, but for these fields."""
    config = dataclasses.replace(selected(function, arrays, card_under_test()), **fields)
    return Kernels(card_under_test(), config=config)


def forcing(route, **fields):
    """An `implementation` that takes a route wherever that can run."""
    return Kernels(card_under_test(), route, **fields)


def kernel_names(text):
    """Of the kernels in a lowered program, Mosaic's or interpreted."""
    calls = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    names = [re.search(r"\\00(?!stable)([a-z_]+)_mosaic_gpu\\00", call)[1] for call in calls]
    # JAX 0.10 renames a kernel that changes an array in place. Its instructions tell which.
    telling = {"ld.shared": "sum_tiles", "match.any": "rank_samples", "atom.": "plan_bins"}
    telling |= {"ld.global.nc.L2::128B.v4": "join_parts", "": "place_samples"}
    names = [
        name.replace("new_body", next(telling[code] for code in telling if code in call))
        for name, call in zip(names, calls, strict=True)
    ]
    return sorted(names + re.findall(r"call @(\w+)_interpreted", text))
