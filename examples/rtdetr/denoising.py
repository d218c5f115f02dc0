"""Contrastive denoising: in training, extra queries start from noised copies of the targets.

A near copy must give its target back, and a far one must say that it sees nothing. Neither needs
matching, so the decoder learns from them while the matching is still unsteady.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .boxes import Targets, from_corners, to_corners
from .config import Config


class Copies(NamedTuple):
    """Groups, each of a near copy of every target and then a far copy of every target.

    The number of slots is static. The image with the most targets sets the size of a group, so
    the number of groups changes from batch to batch, and nothing is compiled again.
    """

    noised: Targets  # (batch, slots)
    wanted: Targets  # (batch, slots), of which the near copies are real
    group: Array  # (slots,)
    groups: Array  # how many fit whole. Slots after those are left out of the loss.

    def attention_mask(self, queries: int) -> Array:
        """All see the ordinary queries, which come last. Only its own group sees a copy."""
        group = jnp.concatenate([self.group, jnp.full(queries, -1)])
        return (group[:, None] == group) | (group == -1)


def draw(key: Array, shape: tuple[int, ...], classes: int) -> tuple[Array, Array, Array]:
    """For each copy: whether its label changes, the new label, and each edge's move in (-1, 1)."""
    numbers = jax.random.uniform(key, (*shape, 6))
    return numbers[..., 0] < 0.25, (numbers[..., 1] * classes).astype(int), 2 * numbers[..., 2:] - 1


def noised_copies(targets: Targets, config: Config, key: Array) -> Copies:
    slots = jnp.arange(2 * max(config.denoising, targets.real.shape[1]))
    most = jnp.maximum(targets.real.sum(1).max(), 1)
    group, far = jnp.divmod(slots // most, 2)
    groups = jnp.maximum(config.denoising // most, 1) * targets.real.any()
    labels, boxes, real = (x[:, slots % most] for x in targets)
    real &= group < groups

    changes, others, moves = draw(key, real.shape, len(config.labels))
    # An edge of a near copy moves by up to half of the box's side, and of a far one by half to all.
    moves += far[:, None] * jnp.sign(moves)
    corners = jnp.clip(to_corners(boxes) + moves * jnp.tile(boxes[..., 2:], 2) / 2, 0, 1)
    # Edges may cross, which leaves a box with no width.
    moved = jnp.clip(jnp.where(real[..., None], from_corners(corners), 0), 1e-5, 1 - 1e-5)
    named = jnp.where(real, jnp.where(changes, others, labels), len(config.labels))
    noised = Targets(named, moved, real)
    return Copies(noised, Targets(labels, boxes, real & (far == 0)), group, groups)
