"""RT-DETRv2 (Lv and others, 2024), put together from its parts."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from .backbone import Backbone
from .boxes import Predictions, to_corners
from .config import Config
from .decoder import Decoder, Proposals, class_head
from .denoising import Copies
from .encoder import Encoder
from .layers import ConvNorm


class Outputs(NamedTuple):
    found: Predictions  # along a first axis: the proposals, and then each decoder layer's
    denoised: Predictions  # each decoder layer's, for the noised copies


class Detections(NamedTuple):
    """For each image, by falling score."""

    scores: Array
    labels: Array
    corners: Array  # (x1, y1, x2, y2), as fractions of the image's sides


class RTDetr(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config, widths = config, (config.encoder_width, config.width)
        self.backbone, self.encoder = Backbone(config, rngs), Encoder(config, rngs)
        self.to_memory = nnx.List(ConvNorm(*widths, rngs=rngs) for _ in range(3))
        self.proposals, self.decoder = Proposals(config, rngs), Decoder(config, rngs)
        self.label_embed = label_embed(config, rngs)

    def relabel(self, labels: tuple[str, ...], rngs: nnx.Rngs) -> None:
        """Replaces the layers that depend on the classes with fresh ones."""
        self.config = config = dataclasses.replace(self.config, labels=labels)
        self.proposals.class_head = class_head(config, rngs)
        self.decoder.class_heads = nnx.List(class_head(config, rngs) for _ in range(config.layers))
        self.label_embed = label_embed(config, rngs)

    def __call__(self, images: Array, copies: Copies | None = None) -> Outputs:
        """Takes RGB from 0 to 255, `(batch, height, width, 3)`, with sides that 32 divides."""
        maps = self.encoder(self.backbone(images / 255))
        maps = [project(x) for project, x in zip(self.to_memory, maps, strict=True)]
        levels = tuple(x.shape[1:3] for x in maps)
        memory = jnp.concatenate([x.reshape(len(x), -1, x.shape[-1]) for x in maps], 1)

        count = self.config.queries
        x, proposed = self.proposals(memory, levels, count)
        x, boxes, mask = lax.stop_gradient(x), proposed.boxes, None
        if copies and self.label_embed:
            noised, mask = copies.noised, copies.attention_mask(count)
            named = self.label_embed(noised.labels)
            named = jnp.where(noised.real[..., None], named, lax.stop_gradient(named))
            x, boxes = jnp.concatenate([named, x], 1), jnp.concatenate([noised.boxes, boxes], 1)
        decoded = self.decoder(x, boxes, memory, levels, mask)

        def after(proposal: Array, layers: Array) -> Array:
            return jnp.concatenate([proposal[None], layers[:, :, -count:]])

        denoised = jax.tree.map(lambda layers: layers[:, :, :-count], decoded)
        return Outputs(jax.tree.map(after, proposed, decoded), denoised)


def label_embed(config: Config, rngs: nnx.Rngs) -> nnx.Embed | None:
    """For the noised copies. Its last row stands for padding, and is not trained."""
    return nnx.Embed(len(config.labels) + 1, config.width, rngs=rngs) if config.denoising else None


@jax.jit
def detect(model: RTDetr, images: Array) -> Detections:
    """The best pairs of a query and a class. Matching has taught the model not to need NMS."""
    logits, boxes = (layers[-1] for layers in model(images).found)
    scores, best = lax.top_k(nnx.sigmoid(logits).reshape(len(images), -1), model.config.queries)
    queries, labels = jnp.divmod(best, logits.shape[-1])
    return Detections(scores, labels, jnp.take_along_axis(to_corners(boxes), queries[..., None], 1))
