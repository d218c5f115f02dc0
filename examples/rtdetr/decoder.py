"""The decoder: the likeliest pixels become queries, and each layer then refines their boxes."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import jaxdeform as jd

from .boxes import Predictions, logit
from .config import Config
from .layers import MLP, layer_norm

Levels = tuple[tuple[int, ...], ...]  # each map's height and width


def class_head(config: Config, rngs: nnx.Rngs) -> nnx.Linear:
    """It starts by giving every class 1%, since most queries find nothing."""
    rare = nnx.initializers.constant(-math.log(99))
    return nnx.Linear(config.width, len(config.labels), bias_init=rare, rngs=rngs)


def box_head(config: Config, rngs: nnx.Rngs) -> MLP:
    """It starts by leaving every box where it is."""
    head = MLP(config.width, config.width, config.width, 4, rngs=rngs)
    head.layers[-1].kernel[...] *= 0
    return head


def anchors(levels: Levels) -> np.ndarray:
    """A box around each pixel of each map. Coarser maps have larger ones."""
    boxes = []
    for level, (height, width) in enumerate(levels):
        y, x = np.indices((height, width)).reshape(2, -1) + 0.5
        side = np.full_like(x, 0.05 * 2**level)
        boxes.append(np.stack([x / width, y / height, side, side], -1))
    return np.concatenate(boxes).astype(np.float32)


class Proposals(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        linear = nnx.Linear(config.width, config.width, rngs=rngs)
        self.embed = nnx.Sequential(linear, layer_norm(config.width, rngs))
        self.class_head, self.box_head = class_head(config, rngs), box_head(config, rngs)

    def __call__(self, memory: Array, levels: Levels, count: int) -> tuple[Array, Predictions]:
        """The features of the `count` pixels with the highest scores, and what they predict."""
        boxes = anchors(levels)
        inside = ((boxes > 0.01) & (boxes < 0.99)).all(-1, keepdims=True)
        features = self.embed(jnp.where(inside, memory, 0))
        logits = self.class_head(features).astype(jnp.float32)
        _, best = lax.top_k(logits.max(-1), count)
        features, logits = (jnp.take_along_axis(x, best[..., None], 1) for x in (features, logits))
        start = jnp.where(inside, logit(jnp.asarray(boxes)), jnp.inf)[best]
        return features, Predictions(logits, nnx.sigmoid(start + self.box_head(features)))


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, heads = config.width, config.heads
        self.self_attn = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.self_attn_layer_norm = layer_norm(width, rngs)
        self.encoder_attn = jd.nnx.DeformAttention(
            width, width, heads, 3, config.points, method=config.method, rngs=rngs
        )
        self.encoder_attn_layer_norm = layer_norm(width, rngs)
        self.fc1 = nnx.Linear(width, config.hidden, rngs=rngs)
        self.fc2 = nnx.Linear(config.hidden, width, rngs=rngs)
        self.final_layer_norm = layer_norm(width, rngs)

    def __call__(
        self,
        x: Array,
        place: Array,
        boxes: Array,
        memory: Array,
        levels: Levels,
        mask: Array | None,
    ) -> Array:
        x = self.self_attn_layer_norm(x + self.self_attn(x + place, x + place, x, mask=mask))
        seen = self.encoder_attn(x + place, boxes[:, :, None], memory, levels)
        x = self.encoder_attn_layer_norm(x + seen)
        return self.final_layer_norm(x + self.fc2(nnx.relu(self.fc1(x))))


class Decoder(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.query_pos_head = MLP(4, 2 * config.width, config.width, rngs=rngs)
        self.layers = nnx.List(Layer(config, rngs) for _ in range(config.layers))
        self.class_heads = nnx.List(class_head(config, rngs) for _ in range(config.layers))
        self.box_heads = nnx.List(box_head(config, rngs) for _ in range(config.layers))

    def __call__(
        self, x: Array, boxes: Array, memory: Array, levels: Levels, mask: Array | None
    ) -> Predictions:
        """Every layer's predictions, along a first axis."""
        all_logits, all_boxes = [], []
        for layer, classify, move in zip(
            self.layers, self.class_heads, self.box_heads, strict=True
        ):
            boxes = lax.stop_gradient(boxes)
            x = layer(x, self.query_pos_head(boxes), boxes, memory, levels, mask)
            boxes = nnx.sigmoid(logit(boxes) + move(x))
            all_logits.append(classify(x).astype(jnp.float32))
            all_boxes.append(boxes)
        return Predictions(jnp.stack(all_logits), jnp.stack(all_boxes))
