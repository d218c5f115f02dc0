"""Random boxes, and their overlap worked out one pair at a time."""

import numpy as np


def random_boxes(seed, shape, image=100.0, side=40.0):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, image, (*shape, 2))
    ends = corners + random.uniform(1, side, (*shape, 2))
    return np.concatenate([corners, ends], -1).astype(np.float32)


def area(x1, y1, x2, y2):
    return max(x2 - x1, 0) * max(y2 - y1, 0)


def iou(a, b, generalized=False):
    a, b = list(map(float, a)), list(map(float, b))
    both = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    either = area(*a) + area(*b) - both
    around = area(min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3]))
    gap = (around - either) / around if generalized and around else 0
    return (both / either if either else 0) - gap
