"""Trains a tiny Mamba-style block on rows that pack several documents.

The documents are random tokens. At each position the model must name its document's first token.
So its convolution has to notice where a document starts, and its scan has to carry that token on.
"""

import argparse
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

import jaxdeform as jd

VOCABULARY, WIDTH = 8, 32
ROWS, LENGTH, MEAN_DOCUMENT = 16, 64, 12


def scan(decay: Array, inputs: Array, segment_ids: Array) -> Array:
    """`state = decay * state + inputs` along each row, from zero wherever the id changes."""
    continues = segment_ids == jnp.roll(segment_ids, 1, axis=1)

    def advance(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        state = now[0] * state + now[1]
        return state, state

    by_time = (decay * continues[..., None]).swapaxes(0, 1), inputs.swapaxes(0, 1)
    return jax.lax.scan(advance, jnp.zeros_like(inputs[:, 0]), by_time)[1].swapaxes(0, 1)


class Model(nn.Module):
    """Mamba's block with one number of state for each channel, between an embedding and a head."""

    @nn.compact
    def __call__(self, tokens: Array, segment_ids: Array) -> Array:
        embedded = nn.Embed(VOCABULARY, WIDTH)(tokens)
        x, gate = jnp.split(nn.Dense(2 * WIDTH)(nn.RMSNorm()(embedded)), 2, axis=-1)
        x = jd.linen.DepthwiseConv((4,), padding="CAUSAL", activation="silu")(x, segment_ids)
        step = nn.softplus(nn.Dense(WIDTH)(x) - 2)  # how much each token writes, and erases
        x = scan(jnp.exp(-step), step * x, segment_ids)
        return nn.Dense(VOCABULARY)(nn.RMSNorm()(embedded + nn.Dense(WIDTH)(x * nn.silu(gate))))


def packed_rows(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, their segment ids, and the first token of each one's document."""
    tokens = rng.integers(VOCABULARY, size=(ROWS, LENGTH))
    starts = rng.random((ROWS, LENGTH)) < 1 / MEAN_DOCUMENT
    first = np.maximum.accumulate(starts * np.arange(LENGTH), axis=1)
    return tokens, starts.cumsum(axis=1), np.take_along_axis(tokens, first, axis=1)


def train(model: Model, rng: np.random.Generator, steps: int) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-2, steps))

    def loss(params: Any, tokens: ArrayLike, segment_ids: ArrayLike, targets: ArrayLike) -> Array:
        logits = model.apply(params, tokens, segment_ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @jax.jit
    def step(params: Any, state: Any, *batch: ArrayLike) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    start = time.perf_counter()
    params = jax.jit(model.init)(jax.random.key(0), *packed_rows(rng)[:2])
    state = optimizer.init(params)
    for number in range(1, steps + 1):
        params, state, value = step(params, state, *packed_rows(rng))
        if number % 50 == 0 or number == steps:
            print(f"step {number:4}/{steps}  loss {value:.3f}  {time.perf_counter() - start:.1f} s")
    return params


def main(command: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    model, rng = Model(), np.random.default_rng(0)
    params = train(model, rng, parser.parse_args(command).steps)

    tokens, segment_ids, targets = packed_rows(rng)
    predict = jax.jit(model.apply)
    logits = np.asarray(predict(params, tokens, segment_ids))
    right = (logits.argmax(-1) == targets).mean()
    print(f"{right:.1%} of fresh positions are right, where a guess gets {1 / VOCABULARY:.1%}")

    last = segment_ids[0] == segment_ids[0, -1]
    alone = np.asarray(predict(params, tokens[:1, last], segment_ids[:1, last]))
    error = abs(logits[:1, last] - alone).max()
    print(f"A document's logits, packed and alone, differ by {error:.0e}")


if __name__ == "__main__":
    main()
