"""Draws the groups' speed-ups as SVG: a bar for the mean, and a dot for each case."""

import html
import math
from collections.abc import Iterator

from benchmarks.cases import catalog
from benchmarks.harness.records import Records
from benchmarks.report import speedups

_PASSES = ("forward", "#9ecae1"), ("forward + backward", "#3182bd")
_TICKS = 0.5, 1, 2, 4, 8, 16, 32
_LEFT, _TOP, _PANEL, _GUTTER, _ROW, _BAR = 215, 72, 250, 55, 28, 11  # pixels
_BOTTOM = _TOP + _ROW * len(catalog.GROUPS)
_INK = "#333"


def draw(records: Records, title: str) -> str:
    width, height = _LEFT + 2 * (_PANEL + _GUTTER), _BOTTOM + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="12" fill="{_INK}">',
        _box(0, 0, width, height, "white"),
        _text(10, 20, title, "start", size=14),
    ]
    for i, (label, colour) in enumerate(_PASSES):
        parts += [_box(10 + 80 * i, 32, _BAR, _BAR, colour), _text(26 + 80 * i, 42, label, "start")]
    for row, group in enumerate(catalog.GROUPS):
        parts.append(_text(_LEFT - 10, _TOP + _ROW * row + 16, str(group).replace("`", ""), "end"))
    for i, dtype in enumerate(catalog.DTYPES):
        parts += _panel(records, dtype, _LEFT + i * (_PANEL + _GUTTER))
    return "\n".join([*parts, "</svg>\n"])


def _panel(records: Records, dtype: str, left: float) -> Iterator[str]:
    def at(ratio: float) -> float:
        """On a logarithmic axis. What lies beyond it is drawn at its end."""
        share = math.log(ratio / _TICKS[0]) / math.log(_TICKS[-1] / _TICKS[0])
        return left + _PANEL * min(max(share, 0), 1)

    yield _text(left + _PANEL / 2, _TOP - 10, dtype, "middle", size=13)
    for tick in _TICKS:
        yield _box(at(tick) - 0.5, _TOP, 1, _BOTTOM - _TOP, _INK if tick == 1 else "#e5e5e5")
        yield _text(at(tick), _BOTTOM + 16, f"{tick}x", "middle")
    for row, group in enumerate(catalog.GROUPS):
        tasks = group.tasks(dtype)
        cases = [c.ratios for task in tasks if (c := speedups.compare(records, task))]
        for i, mean in enumerate(speedups.mean(records, tasks) or ()):
            top = _TOP + _ROW * row + (_BAR + 1) * i
            start, end = sorted([at(1), at(mean)])
            yield _box(start, top, end - start, _BAR, _PASSES[i][1])
            for ratios in cases:
                yield f'<circle cx="{at(ratios[i]):.1f}" cy="{top + _BAR / 2}" r="1.7"/>'
            rightmost = max(1, *(ratios[i] for ratios in cases))
            yield _text(at(rightmost) + 6, top + _BAR - 2, f"{mean:.2f}x", "start", size=10)


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str, size: int = 12) -> str:
    place = f'x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-size="{size}"'
    return f"<text {place}>{html.escape(text)}</text>"
