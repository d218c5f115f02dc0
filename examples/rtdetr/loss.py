"""Hungarian matching and the loss. Every shape is static, so both compile into the step."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jaxdeform as jd

from .boxes import Predictions, Targets, to_corners
from .denoising import noised_copies
from .model import RTDetr

L1_WEIGHT, GIOU_WEIGHT = 5, 2


def costs(found: Predictions, targets: Targets) -> Array:
    """`(layers, batch, queries, objects)`: how badly each query would stand for each target."""
    logits = jnp.take_along_axis(found.logits, targets.labels[None, :, None], -1)
    if_present, if_absent = (
        optax.sigmoid_focal_loss(logits, jnp.full_like(logits, truth), alpha=0.25)
        for truth in (1, 0)
    )
    l1 = abs(found.boxes[..., None, :] - targets.boxes[:, None]).sum(-1)
    giou = jd.box_iou(to_corners(found.boxes), to_corners(targets.boxes), generalized=True)
    return 2 * (if_present - if_absent) + L1_WEIGHT * l1 - GIOU_WEIGHT * giou


def match(found: Predictions, targets: Targets) -> tuple[Array, Array]:
    """Each target's query, and whether it has one. One call matches every layer and image."""
    real = jnp.broadcast_to(targets.real, (len(found.logits), *targets.real.shape))
    return jd.assign(costs(lax.stop_gradient(found), targets), mask=real)


def query_losses(found: Predictions, wanted: Targets) -> Array:
    """Each query's loss against its own target. Where that is not real, it should see nothing."""
    pairs = [to_corners(boxes)[..., None, :] for boxes in (found.boxes, wanted.boxes)]
    iou, giou = jd.box_iou(*pairs)[..., 0, 0], jd.box_iou(*pairs, generalized=True)[..., 0, 0]
    box = L1_WEIGHT * abs(found.boxes - wanted.boxes).sum(-1) + GIOU_WEIGHT * (1 - giou)

    # The varifocal loss: the right class should score its box's IoU, and every other class 0.
    right = jax.nn.one_hot(wanted.labels, found.logits.shape[-1], dtype=bool)
    right &= wanted.real[..., None]
    goal = lax.stop_gradient(right * iou[..., None])
    weight = lax.stop_gradient(jnp.where(right, goal, 0.75 * jax.nn.sigmoid(found.logits) ** 2))
    varifocal = weight * optax.sigmoid_binary_cross_entropy(found.logits, goal)
    return varifocal.sum(-1) + jnp.where(wanted.real, box, 0)


def matched_loss(found: Predictions, targets: Targets) -> Array:
    rows, matched = match(found, targets)
    queries = jnp.arange(found.logits.shape[2])
    owns = (queries[:, None] == rows[:, :, None]) & matched[:, :, None]  # queries by objects
    own = jnp.arange(len(targets.real))[:, None], owns.argmax(-1)
    return query_losses(found, Targets(targets.labels[own], targets.boxes[own], owns.any(-1))).sum()


def training_loss(model: RTDetr, images: Array, targets: Targets, key: Array) -> Array:
    """The sum over the proposals and the decoder's layers, for each object in the batch."""
    copies = noised_copies(targets, model.config, key) if model.config.denoising else None
    found, denoised = model(images, copies)
    total = matched_loss(found, targets)
    if copies:
        losses = query_losses(denoised, copies.wanted)
        total += losses.sum(where=copies.group < copies.groups) / jnp.maximum(copies.groups, 1)
    return total / jnp.maximum(targets.real.sum(), 1)
