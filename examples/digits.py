"""Trains a small deformable network on distorted digits, beside its twin with plain convolutions.

Run it with `make demo`.
"""

import argparse
import pathlib
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from jax import Array
from jax.scipy.ndimage import map_coordinates
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxdeform as jd

SIZE = 24
BATCH = 64
STRIDES = (2, 2, 1)
FEATURES = (16, 32, 32)


class Net(nn.Module):
    """Three convolutions, of which the last two are of the given kind, and a linear classifier."""

    conv: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for i, (features, stride) in enumerate(zip(FEATURES, STRIDES, strict=True)):
            conv = self.conv if i else nn.Conv
            x = conv(features, (3, 3), stride, 1, name=f"conv{i}")(x)
            x = nn.relu(nn.GroupNorm(features)(x))
        return nn.Dense(10)(x.max((-3, -2)))


@jax.vmap
def distort(key: Array, digit: Array) -> Array:
    """An 8x8 digit at a random size, angle and place on a larger canvas."""
    scale, angle, down, right = jax.random.uniform(key, (4,), minval=-1, maxval=1)
    scale, angle = 1.9 + 0.7 * scale, jnp.pi / 4 * angle
    y, x = jnp.indices((SIZE, SIZE)) - (SIZE - 1) / 2
    y, x = (y - 3 * down) / scale, (x - 3 * right) / scale
    source = [y * jnp.cos(angle) - x * jnp.sin(angle), y * jnp.sin(angle) + x * jnp.cos(angle)]
    return map_coordinates(digit, [axis + 3.5 for axis in source], order=1)[..., None]


def train(name: str, net: Net, digits: Array, labels: Array, steps: int) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    if net.conv is jd.linen.DeformConv:
        # Offsets that move as fast as the weights scatter before anything is learned.
        optimizer = optax.chain(optimizer, jd.training.scale_offset_updates(0.1))

    def loss(params: Any, key: Array) -> Array:
        choice, distortion = jax.random.split(key)
        batch = jax.random.choice(choice, len(digits), (BATCH,))
        logits = net.apply(params, distort(jax.random.split(distortion, BATCH), digits[batch]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch]).mean()

    @jax.jit
    def step(params: Any, state: Any, number: int) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, jax.random.key(number))
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = jax.jit(net.init)(jax.random.key(0), jnp.zeros((BATCH, SIZE, SIZE, 1)))
    state, start = optimizer.init(params), time.perf_counter()
    kernels = "mosaic_gpu" in step.lower(params, state, 0).as_text()
    print(f"{name}: {'Pallas kernels' if kernels else 'XLA'} on {jax.devices()[0].device_kind}")
    for number in range(1, steps + 1):
        params, state, value = step(params, state, number)
        if number % 100 == 0 or number == steps:
            progress = f"step {number:4}/{steps}  loss {value:.3f}"
            print(f"  {progress}  {time.perf_counter() - start:5.1f} s", flush=True)
    return params


def plot(net: Net, params: Any, images: Array, path: pathlib.Path) -> None:
    """Draws where three outputs of the first deformable layer sample each image."""
    _, state = jax.jit(lambda: net.apply(params, images, mutable="intermediates"))()
    points = jd.points.collect(state)["conv1"]
    figure, axes = plt.subplots(1, len(images), figsize=(10, 2.4), layout="constrained")
    for example, ax in enumerate(axes):
        jd.points.plot(points, images[example], [(1, 1), (3, 4), (5, 1)], example=example, ax=ax)
    figure.suptitle("Learned sampling points of three outputs; lines start on the regular 3x3 grid")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--picture", type=pathlib.Path, default="sampling_points.png")
    arguments = parser.parse_args()

    data = load_digits()
    parts = train_test_split(data.images / 16, data.target, test_size=0.2, random_state=0)
    digits, test_digits, labels, test_labels = map(jnp.asarray, parts)
    # Each held-out digit is tested under five distortions.
    test_digits, test_labels = jnp.tile(test_digits, (5, 1, 1)), jnp.tile(test_labels, 5)
    images = distort(jax.random.split(jax.random.key(-1), len(test_digits)), test_digits)

    nets = {"plain": Net(nn.Conv), "deformable": Net(jd.linen.DeformConv)}
    params = {name: train(name, net, digits, labels, arguments.steps) for name, net in nets.items()}
    for name, net in nets.items():
        accuracy = (jax.jit(net.apply)(params[name], images).argmax(-1) == test_labels).mean()
        count = sum(leaf.size for leaf in jax.tree.leaves(params[name]))
        print(f"{name:>10}: {accuracy:.1%} of held-out digits right, with {count:,} parameters")
    plot(nets["deformable"], params["deformable"], images[:5], arguments.picture)
    print(f"The learned sampling points are in {arguments.picture}")


if __name__ == "__main__":
    main()
