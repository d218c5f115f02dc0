"""Every case, the groups that are averaged, and the tasks whose figures are published."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from benchmarks.cases import (
    deform_conv,
    depthwise_conv,
    detection,
    detector,
    first_steps,
    memory_bound,
    resampling,
    roi_align,
    routes,
    sampling,
    shapes,
    steps,
    stress,
)
from benchmarks.harness import route
from benchmarks.harness.measure import Run
from benchmarks.harness.records import Result, Task
from benchmarks.harness.workers import Alone

EACH_OP: dict[str, dict[str, Any]] = {
    "deform_conv": deform_conv.LARGE_BATCHES | deform_conv.BATCH_2,
    "deform_aggregate": sampling.AGGREGATE,
    "deform_attention": sampling.ATTENTION,
    "grid_sample": sampling.WARPS,
    "warp": sampling.FLOWS | sampling.ONE_CHANNEL,
    "splat": resampling.SPLAT,
    "resize": resampling.RESIZE,
    "map_coordinates": resampling.SPLINES,
    "roi_align": roi_align.CASES,
    "depthwise_conv": (
        depthwise_conv.WINDOWS_TO_7
        | depthwise_conv.LARGE_WINDOWS
        | depthwise_conv.CAUSAL
        | depthwise_conv.PACKED
    ),
    "normalize": memory_bound.NORMALIZE,
    "upsample_nearest": memory_bound.UPSAMPLE,
    "block_expand": memory_bound.BLOCKS,
    "nms": detection.NMS,
    "assign": detection.ASSIGN,
}
VARIATIONS = {"offsets": stress.OFFSETS, "boxes": stress.BOXES, "batches": stress.BATCHES}
CASES: dict[str, dict[str, Any]] = {
    "steps": steps.CASES | detector.CASES,
    **EACH_OP,
    "between": memory_bound.BETWEEN,
    "shapes": shapes.CASES,
    "routes": routes.CASES,
    "first_steps": first_steps.CASES,
    **VARIATIONS,
}
DTYPES = "bfloat16", "float32"


class Group(NamedTuple):
    """Cases whose speed-ups are averaged."""

    op: str
    cases: Collection[str]
    detail: str = ""
    capability: str | None = None

    def __str__(self) -> str:
        return f"`{self.op}`, {self.detail}" if self.detail else f"`{self.op}`"

    def tasks(self, dtype: str) -> list[Task]:
        return [Task(self.op, case, dtype, self.capability) for case in self.cases]


CONVOLUTIONS = [
    Group("deform_conv", deform_conv.LARGE_BATCHES),
    Group("deform_conv", deform_conv.BATCH_2, "batch 2"),
]
SAMPLING = [
    Group("deform_aggregate", sampling.AGGREGATE),
    Group("deform_attention", sampling.ATTENTION),
    Group("grid_sample", sampling.FEW_CHANNELS, "few channels"),
    Group("grid_sample", sampling.FEATURE_WARPS, "feature maps"),
    Group("grid_sample", sampling.BICUBIC, "bicubic"),
    Group("warp", sampling.FLOWS),
]
POOLING = Group("roi_align", roi_align.CASES)
DEPTHWISE = [
    Group("depthwise_conv", depthwise_conv.WINDOWS_TO_7, "windows to 7"),
    Group("depthwise_conv", depthwise_conv.LARGE_WINDOWS, "large windows"),
    Group("depthwise_conv", depthwise_conv.CAUSAL, "causal with SiLU"),
    Group("depthwise_conv", depthwise_conv.PACKED, "packed sequences"),
]
HEADLINE = [*CONVOLUTIONS, *SAMPLING, POOLING, *DEPTHWISE]
MEMORY_BOUND = [Group(op, EACH_OP[op]) for op in ("normalize", "upsample_nearest", "block_expand")]
GROUPS = [*HEADLINE, *MEMORY_BOUND]
RESAMPLING = [Group(op, EACH_OP[op]) for op in ("splat", "resize", "map_coordinates")]
DETECTION = [Group(op, EACH_OP[op]) for op in ("nms", "assign")]
OTHER_CARDS = Group("deform_conv", deform_conv.LARGE_BATCHES, "other cards' route", "8.0")
AS_A_T4 = [group._replace(capability="7.5") for group in HEADLINE]
ROUTES = Group("routes", routes.CASES)
FIRST_STEPS = Group("first_steps", first_steps.CASES)
OFFSETS = Group("offsets", stress.OFFSETS)
BOXES = Group("boxes", stress.BOXES)
BETWEEN = Group("between", memory_bound.BETWEEN)
ODD_SHAPES = Group(
    "shapes",
    [name for name, case in shapes.CASES.items() if case not in deform_conv.BATCH_2.values()],
)
STEPS = [
    *(Task("steps", case, "bfloat16") for case in steps.CASES if case != "detr-6-layers: torch"),
    *(Task("steps", case, "bfloat16") for case in detector.CASES),
    *(Task("steps", case, "float32") for case in steps.CASES if case.startswith("resnet")),
]
ON_CPU = [
    Task(op, case, "float32")
    for op, cases in {
        "deform_conv": ["rcnn-c3", "rcnn-c5", "edvr"],
        "deform_aggregate": ["dcnv4-s1"],
        "deform_attention": ["detr-encoder"],
        "grid_sample": [*sampling.FEATURE_WARPS, *sampling.FEW_CHANNELS],
        "warp": sampling.ONE_CHANNEL,
        "splat": ["features"],
        "resize": resampling.RESIZE,
        "map_coordinates": ["plane-linear", "scan-linear"],
        "roi_align": ["box-head", "mask-head"],
        "depthwise_conv": EACH_OP["depthwise_conv"],
    }.items()
    for case in cases
]


def stem(case: str) -> str:
    """A case's name, without the package that it needs."""
    return case.partition(": ")[0]


def package(case: str) -> str:
    """What a case of peers alone needs, or "" for a case that has ours."""
    return case.partition(": ")[2]


def tasks_of(groups: Iterable[Group], dtypes: Iterable[str] = ("bfloat16",)) -> list[Task]:
    return [task for dtype in dtypes for group in groups for task in group.tasks(dtype)]


FLAX_STEPS = [task for task in STEPS if not package(task.case)]
# Each task, and whether it has peers. Steps take longest to compile, so they start early: first
# Flax's, and later torch's, since the GPU's memory does not hold both. The rest are in order of
# importance, for a run that is cut short.
PUBLISHED: dict[Task, bool] = {
    **dict.fromkeys([*FLAX_STEPS, *tasks_of(HEADLINE), *STEPS], True),
    **dict.fromkeys(tasks_of(HEADLINE, ["float32"]) + tasks_of(MEMORY_BOUND), True),
    **dict.fromkeys(tasks_of(RESAMPLING, DTYPES) + tasks_of(DETECTION, ["float32"]), True),
    **dict.fromkeys(tasks_of([OFFSETS, BOXES, OTHER_CARDS, ROUTES]), False),
    **dict.fromkeys(tasks_of(MEMORY_BOUND, ["float32"]) + tasks_of([BETWEEN, ODD_SHAPES]), True),
    **dict.fromkeys(tasks_of(AS_A_T4, DTYPES) + tasks_of([FIRST_STEPS]), False),
}


def measure(job: tuple[Task, bool], alone: Alone) -> dict[str, Result]:
    task, peers = job
    run = Run(task.dtype, route.implementation(task.capability, task.route), peers, alone)
    return CASES[task.op][task.case].measure(run)
