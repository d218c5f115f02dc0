"""Small batches, odd sizes and odd channel counts, on which the heuristics must hold too."""

from benchmarks.cases import deform_conv, depthwise_conv, sampling

CASES = {
    "conv-2x50x84x256": deform_conv.Case((2, 50, 84, 256), 256),
    "conv-2x25x42x512": deform_conv.Case((2, 25, 42, 512), 512),
    "conv-3x57x75x40": deform_conv.Case((3, 57, 75, 40), 40),
    "conv-2x61x83x96": deform_conv.Case((2, 61, 83, 96), 96),
    "conv-2x45x67x112": deform_conv.Case((2, 45, 67, 112), 112, offset_groups=7),
    "aggregate-2x57x75x112": sampling.Aggregate((2, 57, 75, 112), 7),
    "aggregate-3x33x47x40": sampling.Aggregate((3, 33, 47, 40), 5),
    "attention-2x45x67x96": sampling.Attention(2, ((45, 67), (23, 34)), heads=6, depth=16),
    "warp-2x135x241x96": sampling.Warp((2, 135, 241, 96)),
    "depthwise-2x113x151x40": depthwise_conv.Case((2, 113, 151, 40), 3),
    "depthwise-2x57x75x96": depthwise_conv.Case((2, 57, 75, 96), 7),
    "depthwise-2x29x37x112": depthwise_conv.Case((2, 29, 37, 112), 5),
}
