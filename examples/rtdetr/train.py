"""Fine-tunes RT-DETRv2 on a folder in COCO's format, or with none trains a small one on digits.

Run the same command again to resume from its last checkpoint.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from tqdm import tqdm

from . import config, digits, evaluate, options
from .boxes import Targets
from .data import Split
from .loss import training_loss
from .model import RTDetr
from .runs import Run


def recipe(steps: int, rate: float, backbone_share: float) -> optax.GradientTransformation:
    def in_backbone(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: path[0].key == "backbone", params)

    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    return optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.adamw(schedule, weight_decay=1e-4),
        optax.masked(optax.scale(backbone_share), in_backbone),
    )


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(
    model: RTDetr, optimizer: nnx.Optimizer, images: Array, targets: Targets
) -> tuple[RTDetr, nnx.Optimizer, Array]:
    """The noise, the model, the matching, the loss and the update, as one program."""
    key = jax.random.key(optimizer.step[...])
    loss, gradients = nnx.value_and_grad(training_loss)(model, images, targets, key)
    optimizer.update(model, gradients)
    return model, optimizer, loss


def parse(command: list[str] | None) -> argparse.Namespace:
    epilog = f"With --data, training starts from {options.DEFAULT} unless you choose other weights."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    add, count = parser.add_argument, options.count
    add("--data", type=Path, help="has SPLIT/ and annotations/instances_SPLIT.json for each split")
    add("--splits", nargs=2, default=["train", "val"], metavar="SPLIT", help="by default train val")
    weights = options.add_weights(parser)
    weights.add_argument("--small", action="store_true", help="a small model with random weights")
    add("--out", type=Path, help="for the checkpoints; runs/DATA by default")
    add("--steps", type=count, default=2500, help="%(default)s by default")
    add("--batch", type=count, default=8, help="%(default)s by default")
    add("--rate", type=options.positive, help="the peak learning rate: 1e-4, or 2e-3 with --small")
    add("--size", type=count, help="the side that images are stretched to, a multiple of 32")
    add("--queries", type=count, help="the most objects that the model can find in an image")
    add("--bfloat16", action="store_true", help="compute in bfloat16, which suits a GPU")
    add("--save-every", type=count, default=500, metavar="STEPS", help="%(default)s by default")
    arguments = parser.parse_args(command)
    folder = arguments.folder or arguments.run
    chosen = os.path.relpath(folder) if folder else arguments.hub
    arguments.small |= not (arguments.data or chosen)
    arguments.origin = "random weights" if arguments.small else chosen or options.DEFAULT
    arguments.rate = arguments.rate or (2e-3 if arguments.small else 1e-4)
    name = arguments.data.resolve().name if arguments.data else "digits"
    arguments.out = arguments.out or Path("runs", name)
    return arguments


def read_data(arguments: argparse.Namespace) -> tuple[Split, Split]:
    folder = arguments.data or arguments.out / "data"
    if not arguments.data:
        digits.write(folder)
    train, val = (Split(folder, name) for name in arguments.splits)
    if train.categories != val.categories:
        raise ValueError(f"The splits' categories differ: {train.categories}, {val.categories}.")
    return train, val


def resumed(arguments: argparse.Namespace, run: Run, train: Split) -> RTDetr:
    """The run's model, unless the command describes another run."""
    notes = run.notes()
    size, queries = notes["config"]["size"], notes["config"]["queries"]
    differences = {
        "with other classes": notes["config"]["labels"] != list(train.categories.values()),
        "on other data": notes["data"] != train.checksum,
        f"from {notes['origin']}": notes["origin"] != arguments.origin,
        f"at --size {size}": arguments.size not in (None, size),
        f"with --queries {queries}": arguments.queries not in (None, queries),
    }
    for difference, applies in differences.items():
        if applies:
            raise ValueError(
                f"{run.folder} holds a run {difference}. Choose another --out. To start from its "
                f"weights, add --run {run.folder}."
            )
    if run.step < arguments.steps:
        print(f"Resuming {run.folder} from step {run.step}")
    else:
        print(f"{run.folder} has already taken {run.step} steps. To train on, raise --steps.")
    return run.model()


def first_model(arguments: argparse.Namespace, run: Run, train: Split) -> RTDetr:
    labels = tuple(train.categories.values())
    rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))  # which compiles faster than the default
    if run.step:
        model = resumed(arguments, run, train)
    elif arguments.small:
        model = RTDetr(config.small(labels), rngs)
    else:
        model = options.load_weights(arguments)
        if model.config.labels != labels:
            print(f"The data has other classes than the model, which gets {len(labels)} new ones")
            model.relabel(labels, rngs)
    size, queries = arguments.size or model.config.size, arguments.queries or model.config.queries
    model.config = dataclasses.replace(model.config, size=size, queries=queries)
    if train.most_objects > queries:
        fullest = train.paths[list(map(len, train.objects)).index(train.most_objects)]
        raise ValueError(
            f"{fullest} has {train.most_objects} boxes, but the model has only {queries} queries. "
            "Ask for more with --queries."
        )
    return model


def fit(model: RTDetr, train: Split, run: Run, arguments: argparse.Namespace) -> RTDetr:
    # A pretrained backbone needs only a tenth of the rate.
    transform = recipe(arguments.steps, arguments.rate, 1.0 if arguments.small else 0.1)
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    if run.step:
        run.fill("optimizer", optimizer)
    # Arrays that are not yet committed to the device would compile the step a second time.
    model, optimizer = jax.device_put((model, optimizer), jax.devices()[0])
    order = itertools.islice(train.shuffled(), run.step * arguments.batch, None)
    numbers = range(run.step + 1, arguments.steps + 1)
    model.train()
    print(f"Compiling the step for {jax.devices()[0].device_kind}, which can take minutes")
    for number in (bar := tqdm(numbers, initial=run.step, total=arguments.steps, unit="step")):
        indices = list(itertools.islice(order, arguments.batch))
        model, optimizer, loss = step(model, optimizer, *train.batch(indices, model.config.size))
        saving = number % arguments.save_every == 0 or number == arguments.steps
        # Reading the loss waits for the device, so most steps load the next batch instead.
        if saving or number % 10 == 0:
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
            if not math.isfinite(loss):
                raise SystemExit(f"The loss is {loss} at step {number}. Try a lower --rate.")
        if saving:
            run.save(number, model, optimizer, arguments.origin, train.checksum)
    return model


def main(command: list[str] | None = None) -> None:
    arguments = parse(command)
    with options.errors_in_one_line():
        train, val = read_data(arguments)
        arguments.out.mkdir(parents=True, exist_ok=True)
        run = Run(arguments.out)
        model = first_model(arguments, run, train)
    if arguments.bfloat16:
        model.set_attributes(dtype=jnp.bfloat16)
    if run.step < arguments.steps:
        model = fit(model, train, run, arguments)
    model.eval()
    found = list(evaluate.results(model, val, arguments.batch))
    overall, loose = evaluate.mean_average_precision(found, val)
    print(f"mAP on {len(val)} validation images: {overall:.3f}, and {loose:.3f} at an IoU of 0.5")
    print(f"Try it: python -m {__package__}.detect {val.paths[0]} --run {run.folder}")


if __name__ == "__main__":
    main()
