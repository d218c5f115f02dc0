"""`assign` and `nms` on what a pretrained DETR finds in a photograph."""

import jax
import numpy as np
import pytest

import jaxdeform as jd
from examples.rtdetr import loss
from examples.rtdetr.boxes import Predictions, Targets, to_corners
from tests.convert.test_pretrained import require_model

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.usefixtures("broadcasting"),
    pytest.mark.xdist_group("rtdetr model"),
]
NAME = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def found():
    """Each of two photographs' 100 queries: the logits of its real classes, and its box."""
    transformers = pytest.importorskip("transformers")
    require_model(NAME)
    import torch
    from sklearn.datasets import load_sample_images

    pixels = np.stack(load_sample_images().images)[:, ::2, ::2] / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    model = transformers.DetrForObjectDetection.from_pretrained(NAME).eval()
    with torch.no_grad():
        outputs = model(torch.tensor(pixels).float().movedim(-1, 1))
    return Predictions(outputs.logits[..., :-1].numpy(), outputs.pred_boxes.numpy())


def test_assign_costs_what_scipys_does(found):
    """The targets are the other photograph's boxes, so many compete for the same queries."""
    from scipy.optimize import linear_sum_assignment

    real = np.arange(100) < np.array([[30], [100]])
    targets = Targets(found.logits[::-1].argmax(-1), found.boxes[::-1], real)
    costs = np.asarray(jax.jit(loss.costs)(Predictions(*(x[None] for x in found)), targets))[0]
    rows, matched = jax.device_get(jd.assign(costs, mask=real))
    np.testing.assert_array_equal(matched, real)
    for cost, chosen, count in zip(costs.astype(float), rows, real.sum(1), strict=True):
        cost, chosen = cost[:, :count], chosen[:count]
        least = cost[linear_sum_assignment(cost)].sum()
        assert len(set(chosen)) == count and least > cost.min(0).sum() + 1
        assert cost[chosen, np.arange(count)].sum() == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("threshold", [0.3, 0.7])
def test_nms_keeps_what_torchvisions_does(found, threshold):
    torchvision = pytest.importorskip("torchvision")
    import torch

    arrays = np.asarray(to_corners(found.boxes)), found.logits.max(-1), found.logits.argmax(-1)
    indices, valid = jax.device_get(jd.nms(*arrays[:2], threshold, classes=arrays[2]))
    for image in range(2):
        want = torchvision.ops.batched_nms(*(torch.tensor(x[image]) for x in arrays), threshold)
        assert indices[image, valid[image]].tolist() == want.tolist() and 0 < len(want) < 100


def test_another_kind_of_model_on_the_hub_is_refused():
    require_model(NAME)
    from examples.rtdetr.pretrained import from_hub

    with pytest.raises(ValueError, match="model_type='detr', but only 'rt_detr_v2'"):
        from_hub(NAME)
