"""What the two commands share: the choice of weights, and how they report bad input."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from . import pretrained
from .model import RTDetr
from .runs import Run

DEFAULT = "PekingU/rtdetr_v2_r18vd"


def add_weights(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    one = parser.add_mutually_exclusive_group()
    one.add_argument("--hub", metavar="NAME", help=f"a model on Hugging Face, such as {DEFAULT}")
    one.add_argument("--folder", type=Path, help="a folder with config.json and model.safetensors")
    one.add_argument("--run", type=Path, help="a folder that training has saved to")
    return one


def load_weights(arguments: argparse.Namespace) -> RTDetr:
    if arguments.run:
        return Run(arguments.run).model()
    if arguments.folder:
        return pretrained.from_folder(arguments.folder)
    return pretrained.from_hub(arguments.hub or DEFAULT)


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)


@contextlib.contextmanager
def errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error
