"""Variations on the usual cases, which show whether our time or memory falls off a cliff."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

from benchmarks.cases import deform_conv, depthwise_conv, memory_bound, roi_align, sampling
from benchmarks.cases.inputs import Spread
from benchmarks.harness import timing
from benchmarks.harness.measure import Contest, OpCase, Run, drawing, shapes_of
from benchmarks.harness.records import OURS, Result


@dataclasses.dataclass
class Variations:
    """Ours alone, with a result for each variation. The first is the usual one."""

    cases: dict[str, OpCase]

    def measure(self, run: Run) -> dict[str, Result]:
        return measure_each({name: (case, run) for name, case in self.cases.items()})


def measure_each(variations: dict[str, tuple[OpCase, Run]]) -> dict[str, Result]:
    """Ours alone, in one turn. Variations of the same shapes and kernels share their programs."""
    contests: dict[str, Contest] = {}
    trials, results, passes = {}, {}, {}
    with ThreadPoolExecutor() as pool:
        for name, (case, run) in variations.items():
            problem = case.problem(run.dtype)
            if (key := str((shapes_of(problem), run.kernels))) not in contests:
                contests[key] = Contest(problem, dataclasses.replace(run, peers=False), pool)
            trials[name] = contests[key], drawing(problem, pool)
    with run.alone():
        for name, (contest, draw) in trials.items():
            its_results, its_passes = contest.check(draw())
            results[name], passes[name] = its_results[OURS], its_passes[OURS]
        timing.fill_in(results, passes)
    return results


_USUAL: dict[str, Any] = {
    **deform_conv.LARGE_BATCHES,
    **depthwise_conv.WINDOWS_TO_7,
    **sampling.AGGREGATE,
    **sampling.ATTENTION,
    **sampling.WARPS,
    **memory_bound.NORMALIZE,
    **memory_bound.UPSAMPLE,
    **memory_bound.BLOCKS,
}


def _times(case: Any, factor: int) -> Any:
    if isinstance(case, sampling.Attention):
        return dataclasses.replace(case, images=factor * case.images)
    return dataclasses.replace(case, x=(factor * case.x[0], *case.x[1:]))


OFFSETS = {
    name: Variations({s: dataclasses.replace(_USUAL[name], spread=s) for s in get_args(Spread)})
    for name in ("rcnn-c4", "basicvsr", "dcnv4-s1", "detr-encoder", "dino-decoder", "image-warp")
}
_THOUSAND = dataclasses.replace(roi_align.CASES["box-head"], boxes=1000)
BOXES = {
    "thousand-boxes": Variations(
        {s: dataclasses.replace(_THOUSAND, spread=s) for s in get_args(roi_align.Spread)}
    )
}
BATCHES = {
    name: Variations({f"{factor}x": _times(_USUAL[name], factor) for factor in (1, 10)})
    for name in (
        *("rcnn-c4", "dcnv4-s3", "dino-decoder", "flow-warp"),
        *("convnext-s3", "ssd-conv4", "yolo", "unfold-3"),
    )
}
