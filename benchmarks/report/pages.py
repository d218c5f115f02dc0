"""Regenerates the README's tables, the benchmark page and the chart from benchmarks/results."""

import argparse
import pathlib
import re
import sys

from benchmarks.cases import catalog
from benchmarks.cases.catalog import DTYPES, tasks_of
from benchmarks.harness import records
from benchmarks.harness.records import ORDINARY, OUR_KERNELS, Records
from benchmarks.report import chart, published, tables

ROOT = pathlib.Path(__file__).parents[2]
PAGES = "README.md", "docs/benchmarks.md"
CHART = "docs/speed.svg"

# The README shows the first group of each of these ops, which is its most usual use.
_IN_README = [
    next(group for group in catalog.HEADLINE if group.op == op)
    for op in ("deform_conv", "deform_attention", "grid_sample", "roi_align", "depthwise_conv")
]

# A page's generated text stands between `<!-- name -->` and `<!-- end name -->`.
_BLOCK = re.compile(r"(?s)<!-- ([^>]+) -->\n.*?<!-- end \1 -->")


def generate() -> dict[pathlib.Path, str]:
    """What each file should hold."""
    figures = published.with_separate_runs(published.read())
    cards = " and ".join(dict.fromkeys(record.setting.card for record in figures.values()))
    blocks = {"card": f"Measured on: {cards or 'no card yet'}.", **_tables(figures)}

    def fill(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{blocks[found[1]]}\n<!-- end {found[1]} -->"

    pages = {ROOT / page: _BLOCK.sub(fill, (ROOT / page).read_text()) for page in PAGES}
    title = f"Speed-up over the fastest peer, as geometric mean and for each case: {cards}"
    return pages | {ROOT / CHART: chart.draw(figures, title)}


def write() -> None:
    for path, text in generate().items():
        path.write_text(text)


def _tables(figures: Records) -> dict[str, str]:
    small = [
        *catalog.CONVOLUTIONS[1].tasks("bfloat16"),
        *(task for task in tasks_of(catalog.SAMPLING) if task.case.endswith("decoder")),
        *tasks_of([catalog.ODD_SHAPES]),
    ]
    contested = [
        *tasks_of([*catalog.GROUPS, *catalog.RESAMPLING], DTYPES),
        *tasks_of([catalog.ODD_SHAPES, catalog.OTHER_CARDS, catalog.BETWEEN]),
    ]
    return {
        "setting": tables.settings(figures),
        "headline": tables.headline(figures, _IN_README),
        "over ordinary": tables.over_ordinary(figures, catalog.CONVOLUTIONS[0]),
        "groups": tables.groups(figures, catalog.HEADLINE),
        "steps": tables.steps(figures),
        "steps in full": tables.steps_in_full(figures),
        "losses": tables.losses(figures, contested),
        "failures": tables.failures(figures),
        "deform_conv": tables.cases(figures, catalog.CONVOLUTIONS, ORDINARY),
        "sampling": tables.cases(figures, catalog.SAMPLING),
        "resampling": tables.cases(figures, catalog.RESAMPLING),
        "detection": tables.by_wall_clock(figures, tasks_of(catalog.DETECTION, ["float32"])),
        "roi_align": tables.cases(figures, [catalog.POOLING]),
        "boxes": tables.variations(figures, tasks_of([catalog.BOXES])),
        "depthwise_conv": tables.cases(figures, catalog.DEPTHWISE, "copy floor"),
        **{
            g.op: tables.cases(figures, [g], OUR_KERNELS, "copy floor")
            for g in catalog.MEMORY_BOUND
        },
        "between": tables.between(figures),
        "small": tables.both_clocks(figures, small),
        "offsets": tables.variations(figures, tasks_of([catalog.OFFSETS])),
        "other cards": tables.speed_ups(figures, catalog.OTHER_CARDS),
        "t4": tables.over_xla(figures, catalog.AS_A_T4),
        "routes": tables.routes(figures, tasks_of([catalog.ROUTES])),
        "first steps": tables.first_steps(figures, tasks_of([catalog.FIRST_STEPS])),
        "cpu": tables.on_cpu(published.read_on_cpu(), catalog.ON_CPU),
    }


def main(command: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    about = "files from `python -m benchmarks --json` to take in first; a later figure wins"
    parser.add_argument("runs", nargs="*", type=pathlib.Path, help=about)
    try:
        published.update(records.read(parser.parse_args(command).runs))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    write()
    kept = published.read()
    for task in catalog.PUBLISHED:
        if task not in kept:
            print(f"Not measured: {task}", file=sys.stderr)
