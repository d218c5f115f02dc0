"""Generates a small data set in COCO's format: scikit-learn's digits, scattered on pages.

The digits are UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

PAGE = 64


def scatter(digits: np.ndarray, random: np.random.Generator) -> tuple[Image.Image, list[Any]]:
    """A page with those of `digits` that found a free place, and the index and box of each."""
    page, taken, placed = Image.new("L", (PAGE, PAGE), "white"), np.zeros((PAGE, PAGE), bool), []
    for index, digit in enumerate(digits):
        ink = Image.fromarray((digit * 255 / 16).astype(np.uint8))
        ink = ink.crop(ink.getbbox())
        scale = random.uniform(1.5, 3)
        width, height = round(ink.width * scale), round(ink.height * scale)
        x, y = (int(random.integers(PAGE - side + 1)) for side in (width, height))
        if not (place := taken[y : y + height, x : x + width]).any():
            place[...] = True
            page.paste("black", (x, y), ink.resize((width, height)))
            placed.append((index, [x, y, width, height]))
    return page, placed


def write(folder: Path, train: int = 4000, val: int = 300) -> None:
    """Writes that many pages. The validation pages have digits that no training page has."""
    data, random = load_digits(), np.random.default_rng(0)
    held_out, rest = np.split(random.permutation(len(data.images)), [360])
    categories = [{"id": digit + 1, "name": str(digit)} for digit in range(10)]
    (folder / "annotations").mkdir(parents=True, exist_ok=True)
    for split, pages, pool in ("train", train, rest), ("val", val, held_out):
        (folder / split).mkdir(exist_ok=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(pages):
            chosen = random.choice(pool, 5)
            page, placed = scatter(data.images[chosen], random)
            page.save(folder / split / f"{number}.png")
            images += [{"id": number, "file_name": f"{number}.png", "width": PAGE, "height": PAGE}]
            for index, box in placed:
                ids = {"id": len(annotations) + 1, "image_id": number}
                category = int(data.target[chosen[index]]) + 1
                annotations += [{**ids, "category_id": category, "bbox": box}]
        contents = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(contents))
