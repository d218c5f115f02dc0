"""Reads a folder in COCO's format as padded batches."""

import functools
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageOps

from .boxes import Targets


def read_image(path: Path) -> Image.Image:
    """In RGB, and the way up that its EXIF tag says, as a viewer shows it."""
    try:
        image = ImageOps.exif_transpose(Image.open(path))
    except OSError as error:
        raise OSError(f"Cannot read {path}: {error}") from error
    if image.mode[0] in "IF":  # which Pillow would cut off at 255
        raise ValueError(f"{path} has more than 8 bits a pixel. Scale it to the range 0 to 255.")
    return image.convert("RGB")


def pixels(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


class Split:
    """The images in `folder/name`, described by `folder/annotations/instances_name.json`."""

    def __init__(self, folder: Path, name: str) -> None:
        file = folder / "annotations" / f"instances_{name}.json"
        try:
            self._read(file, folder / name)
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is not in COCO's format: {error!r}") from error

    def _read(self, file: Path, folder: Path) -> None:
        self.contents = json.loads(file.read_text(encoding="utf-8"))
        self.images = self.contents["images"]
        self.paths = [folder / image["file_name"] for image in self.images]
        if missing := [path for path in self.paths if not path.is_file()]:
            raise ValueError(f"{len(missing)} images of {file} are missing, such as {missing[0]}.")
        self.sizes = [(image["width"], image["height"]) for image in self.images]

        # Ids may have gaps, as COCO's do. A label is a place in this list.
        self.categories = dict(sorted((c["id"], c["name"]) for c in self.contents["categories"]))
        labels = {category: label for label, category in enumerate(self.categories)}
        indices = {image["id"]: index for index, image in enumerate(self.images)}
        self.objects: list[list[tuple[int, list[float]]]] = [[] for _ in self.images]
        for annotation in self.contents["annotations"]:
            for field, known in ("image_id", indices), ("category_id", labels):
                if annotation[field] not in known:
                    raise ValueError(f"{file} uses {field} {annotation[field]}, but lacks that id.")
            if len(annotation["bbox"]) != 4:
                raise ValueError(f"{file} has a bbox that is not four numbers: {annotation}.")
            index = indices[annotation["image_id"]]
            box = _box(annotation["bbox"], self.sizes[index])
            # A crowd is no single object, and an empty box is none at all.
            if not annotation.get("iscrowd") and min(box[2:]) > 0:
                self.objects[index].append((labels[annotation["category_id"]], box))
        if not any(self.objects):
            raise ValueError(f"{file} has no boxes, other than crowds and empty ones.")
        self.most_objects = max(map(len, self.objects))

    def __len__(self) -> int:
        return len(self.images)

    @functools.cached_property
    def checksum(self) -> int:
        """Of the images' names and their objects, wherever the folder is."""
        return zlib.crc32(json.dumps([[path.name for path in self.paths], self.objects]).encode())

    def image(self, index: int) -> Image.Image:
        image, (width, height) = read_image(self.paths[index]), self.sizes[index]
        if (width - height) * (image.width - image.height) < 0:
            raise ValueError(
                f"{self.paths[index]} is {image.width}x{image.height} as a viewer shows it, but "
                f"its boxes are for {width}x{height}. Mend its EXIF rotation, or its annotations."
            )
        return image

    def batch(self, indices: Sequence[int], size: int) -> tuple[jax.Array, Targets]:
        """Every batch is padded to the most objects that any image has."""
        shape = len(indices), self.most_objects
        labels, real = np.zeros(shape, np.int32), np.zeros(shape, bool)
        boxes = np.zeros((*shape, 4), np.float32)
        for row, index in enumerate(indices):
            for column, (label, box) in enumerate(self.objects[index]):
                labels[row, column], boxes[row, column], real[row, column] = label, box, True
        images = np.stack([pixels(self.image(index), size) for index in indices])
        return jax.device_put(images), Targets(*jax.device_put((labels, boxes, real)))

    def shuffled(self) -> Iterator[int]:
        """Indices without end, in the same order on every run, so that a run can resume."""
        random = np.random.default_rng(0)
        while True:
            yield from random.permutation(len(self)).tolist()


def _box(bbox: list[float], size: tuple[int, int]) -> list[float]:
    """From COCO's (left, top, width, height) in pixels, cut to the image."""
    corners = np.cumsum(np.reshape(bbox, (2, 2)), 0) / size
    low, high = corners.clip(0, 1)
    return [*(low + high) / 2, *(high - low)]
