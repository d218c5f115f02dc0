"""Finds the objects in an image, prints them, and draws their boxes."""

import argparse
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageOps

from . import options
from .data import pixels, read_image
from .model import Detections, detect


def draw(image: Image.Image, found: Detections, names: tuple[str, ...]) -> Image.Image:
    """A small image is enlarged, so that its labels can be read."""
    side = max(*image.size, 384)
    picture = ImageOps.contain(image, (side, side))
    pen, font = ImageDraw.Draw(picture), max(16, side // 48)
    for score, label, corners in reversed(list(zip(*found, strict=True))):  # the best on top
        colour = ImageColor.getrgb(f"hsv({137 * int(label) % 360}, 90%, 65%)")
        box = (corners.clip(0, 1) * np.tile(picture.size, 2)).tolist()
        pen.rectangle(box, outline=colour, width=font // 8)
        place, text = (box[0], max(0, box[1] - font)), f" {names[label]}: {score:.0%} "
        pen.rectangle(pen.textbbox(place, text, font_size=font), colour, colour)
        pen.text(place, text, "white", font_size=font)
    return picture


def main(command: list[str] | None = None) -> None:
    epilog = f"The weights are {options.DEFAULT} unless you choose others."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("image", type=Path)
    options.add_weights(parser)
    parser.add_argument("--threshold", type=float, default=0.5, help="the least score to draw")
    parser.add_argument("--picture", type=Path, default="detections.png", help="where to draw")
    arguments = parser.parse_args(command)

    with options.errors_in_one_line():
        image = read_image(arguments.image)
        model = options.load_weights(arguments)
    model.eval()
    batch = jax.device_get(detect(model, pixels(image, model.config.size)[None]))
    found = Detections(*(array[batch.scores >= arguments.threshold] for array in batch))

    for score, label, corners in zip(*found, strict=True):
        x1, y1, x2, y2 = corners.clip(0, 1) * np.tile(image.size, 2)
        name = model.config.labels[label]
        print(f"{score:4.0%}  {name}  from ({x1:.0f}, {y1:.0f}) to ({x2:.0f}, {y2:.0f})")
    with options.errors_in_one_line():
        draw(image, found, model.config.labels).save(arguments.picture)
    print(f"Drew {len(found.scores)} boxes in {arguments.picture}")


if __name__ == "__main__":
    main()
