"""Aligns one volume, or image, to another with a smooth warp, and draws the result.

With no files it makes a volume and a bent copy, and reports how well it found the bend.
"""

import argparse
import pathlib
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array

import jaxdeform as jd

SHAPE = 32, 40, 48  # of the volume that it makes
CONTROLS = 6  # displacements along each axis
STIFFNESS = 2e-4


def smooth(controls: Array, shape: tuple[int, ...]) -> Array:
    """A coarse `(..., channels)` grid, enlarged."""
    return jd.resize(controls, shape, mode="cubic", align_corners=True)


def read(coefficients: Array, displacement: Array) -> Array:
    """A spline at each voxel's own position plus its `(..., rank)` displacement."""
    positions = jnp.indices(coefficients.shape) + jnp.moveaxis(displacement, -1, 0)
    return jd.ndimage.map_coordinates(coefficients, positions, mode="mirror", prefilter=False)


def register(fixed: Array, moving: Array, steps: int) -> Array:
    """The displacement at which to read `moving`, so that it looks like `fixed`."""
    coefficients = jd.ndimage.spline_filter(moving)  # once, and not in every step
    spacing = (np.array(fixed.shape) - 1) / (CONTROLS - 1)  # of the controls, along each axis
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, steps))

    def displacement(controls: Array) -> Array:
        return smooth(spacing * controls, fixed.shape)

    def loss(controls: Array, fixed: Array, coefficients: Array) -> Array:
        mismatch = jnp.mean((read(coefficients, displacement(controls)) - fixed) ** 2) / fixed.var()
        bends = (jnp.diff(controls, axis=axis) for axis in range(fixed.ndim))
        return mismatch + STIFFNESS * sum(jnp.mean(bend**2) for bend in bends)

    @jax.jit
    def step(controls: Array, state: optax.OptState, *volumes: Array) -> tuple:
        value, gradient = jax.value_and_grad(loss)(controls, *volumes)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(controls, updates), state, value

    controls = jnp.zeros((CONTROLS,) * fixed.ndim + (fixed.ndim,))
    state, start = optimizer.init(controls), time.perf_counter()
    for number in range(1, steps + 1):
        controls, state, value = step(controls, state, fixed, coefficients)
        if number % 10 == 0 or number in (1, steps):
            progress = f"step {number:3}/{steps}  loss {value:.5f}"
            print(f"{progress}  {time.perf_counter() - start:5.1f} s", flush=True)
    return displacement(controls)


def made_up() -> tuple[Array, Array, Array]:
    """A bent volume of random blobs, the straight one, and the bend."""
    random = np.random.default_rng(0)
    blobs = smooth(jnp.asarray(random.standard_normal((6, 7, 8, 1))), SHAPE)[..., 0]
    moving, bend = jnp.tanh(2 * blobs), smooth(jnp.asarray(random.normal(0, 2, (3,) * 4)), SHAPE)
    return read(jd.ndimage.spline_filter(moving), bend), moving, bend


def draw(fixed: Array, moving: Array, aligned: Array, path: pathlib.Path) -> None:
    volumes = {"fixed": fixed, "moving": moving, "aligned": aligned}
    volumes |= {"difference before": moving - fixed, "difference after": aligned - fixed}
    figure, axes = plt.subplots(1, len(volumes), figsize=(11, 2.2), layout="constrained")
    low, high = float(fixed.min()), float(fixed.max())
    for ax, (title, volume) in zip(axes, volumes.items(), strict=True):
        colours = ("RdBu", low - high, high - low) if "difference" in title else ("gray", low, high)
        middle = volume[len(volume) // 2] if volume.ndim == 3 else volume
        ax.imshow(middle, cmap=colours[0], vmin=colours[1], vmax=colours[2])
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="the fixed volume and the moving one, as .npy")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--picture", type=pathlib.Path, default="registration.png")
    parser.add_argument("--output", type=pathlib.Path, help="an .npy file for the aligned volume")
    arguments = parser.parse_args()

    if arguments.files:
        volumes, bend = [jnp.asarray(np.load(f), jnp.float32) for f in arguments.files], None
        shapes = [volume.shape for volume in volumes]
        if shapes != shapes[:1] * 2 or len(shapes[0]) not in (2, 3):
            parser.error(f"it takes two arrays of one shape, with 2 or 3 axes, but got {shapes}")
        fixed, moving = volumes
    else:
        fixed, moving, bend = made_up()

    found = register(fixed, moving, arguments.steps)
    aligned = read(jd.ndimage.spline_filter(moving), found)
    before, after = (jnp.sqrt(jnp.mean((volume - fixed) ** 2)) for volume in (moving, aligned))
    print(f"The difference fell from {before:.3f} to {after:.3f}.")
    if bend is not None:
        size, error = (jnp.median(jnp.linalg.norm(d, axis=-1)) for d in (bend, found - bend))
        print(f"The median voxel was {size:.2f} voxels out of place, and is now {error:.2f}.")
    if arguments.output:
        np.save(arguments.output, aligned)
    draw(fixed, moving, aligned, arguments.picture)
    print(f"The picture is in {arguments.picture}")


if __name__ == "__main__":
    main()
