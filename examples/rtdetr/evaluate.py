"""Mean average precision, by pycocotools."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .data import Split
from .model import RTDetr, detect


def results(model: RTDetr, split: Split, batch: int) -> Iterator[dict[str, Any]]:
    """The model's detections, in COCO's format."""
    ids = list(split.categories)
    for start in range(0, len(split), batch):
        # The last batch is filled up with the first images, so that one program serves all.
        indices = [index % len(split) for index in range(start, start + batch)]
        found = jax.device_get(detect(model, split.batch(indices, model.config.size)[0]))
        for row, image in enumerate(split.images[start : start + batch]):
            for score, label, corners in zip(*(array[row] for array in found), strict=True):
                low, high = np.reshape(corners, (2, 2)) * (image["width"], image["height"])
                names = {"image_id": image["id"], "category_id": ids[label]}
                yield {**names, "bbox": [*low, *(high - low)], "score": float(score)}


def mean_average_precision(found: list[dict[str, Any]], split: Split) -> tuple[float, float]:
    """Over IoU thresholds from 0.5 to 0.95, and at 0.5 alone."""
    # pycocotools needs fields that many files leave out, and takes an id of 0 for "no match".
    annotations = [
        {"iscrowd": 0, "area": a["bbox"][2] * a["bbox"][3], **a, "id": number}
        for number, a in enumerate(split.contents["annotations"], 1)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, **split.contents, "annotations": annotations}
        truth.createIndex()
        scores = COCOeval(truth, truth.loadRes(found), "bbox")
        scores.evaluate()
        scores.accumulate()
        scores.summarize()
    return scores.stats[0], scores.stats[1]
