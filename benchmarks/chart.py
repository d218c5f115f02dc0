"""Draws the speed-ups in the docs' bfloat16 tables."""

import re
from collections.abc import Sequence

from benchmarks import report


def draw(ops: Sequence[str]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for row, op in enumerate(ops):
        pairs = re.findall(r"([\d.]+)x\** / \**([\d.]+)x", report.read(f"{op} bfloat16"))
        for i, (label, colour) in enumerate([("forward", "#9ecae1"), ("with backward", "#3182bd")]):
            *cases, mean = (float(pair[i]) for pair in pairs)
            y = row + 0.4 * i - 0.2
            axes.barh(y, mean - 1, 0.38, left=1, color=colour, label=None if row else label)
            axes.plot(cases, [y] * len(cases), ".", color="0.25", markersize=3)
            axes.annotate(f"{mean:.1f}x", (0.93, y), ha="right", va="center", fontsize=8)
    ticks = 1, 2, 4, 8, 16
    axes.set(xscale="log", xlim=(0.7, None), ylim=(len(ops) - 0.5, -0.5))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(ops)), ops)
    axes.minorticks_off()
    axes.axvline(1, color="0.25", linewidth=0.8)
    axes.set_xlabel("Speed-up over the fastest peer, in bfloat16: geometric mean, and each case")
    axes.set_title(report.read(f"{ops[0]} bfloat16").splitlines()[-1].split(",")[0], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(report.PAGE.with_name("speed.svg"), metadata={"Date": None})
