"""The attention of transformers' detectors, whose names and order are ours."""

from typing import Any

import numpy as np

from jaxdeform import linen
from jaxdeform._layers.deform_attention import DeformAttention
from jaxdeform._shapes.indexing import Shape
from jaxdeform.convert._checkpoint import Checkpoint, Fields
from jaxdeform.convert._sources.base import Inferred, Source, divisors


class Transformers(Source):
    layer = DeformAttention
    parts = "sampling_offsets", "attention_weights", "value_proj", "output_proj"
    remedy = "For one without projections, set use_value_proj=False and use_output_proj=False."

    def infer(self, checkpoint: Checkpoint, fields: Fields) -> Inferred:
        key = "attention_weights.weight"
        samples, channels = checkpoint.shape(key, 2)
        stored = _stored_points(checkpoint)

        def fits(num_heads: int, num_levels: int, num_points: Any) -> bool:
            points = tuple(num_points) if np.ndim(num_points) else (num_points,) * num_levels
            counted = len(points) == num_levels and num_heads * sum(points) == samples
            return counted and stored in (None, points)

        found = checkpoint.settle(
            key,
            fits,
            fields,
            num_heads=divisors(channels),
            num_levels=range(1, samples + 1),
            num_points=[stored] if stored else divisors(samples),
        )
        projects = checkpoint.has("value_proj", "output_proj")
        found |= {"features": channels, "use_value_proj": projects, "use_output_proj": projects}
        layer = linen.DeformAttention(**(found | fields))
        return layer, (channels, layer.features, channels)

    def buffers(self, layer: Any) -> dict[str, np.ndarray]:
        scales = 1 / np.repeat(layer._points(), layer._points())
        return {"n_points_scale": scales, "num_points_scale": scales}


def _stored_points(checkpoint: Checkpoint) -> Shape | None:
    """RT-DETRv2 and D-FINE keep `1 / P` for each point, which tells each level's `P`."""
    key = "n_points_scale" if checkpoint.has("n_points_scale") else "num_points_scale"
    if not checkpoint.has(key):
        return None
    scales = checkpoint.array(key, checkpoint.shape(key, 1))
    points: Shape = ()
    while len(rest := scales[sum(points) :]):
        # A level's scales add up to one, up to the rounding of a 16-bit checkpoint.
        count = int(np.argmin(abs(rest.cumsum() - 1))) + 1
        if not np.allclose(rest[:count], 1 / count, rtol=1e-2):
            raise checkpoint.misshapen(key, "it does not hold 1 / P for each of a level's P points")
        points += (count,)
    return points
