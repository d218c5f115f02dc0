"""Times work that is ready to run: by the wall clock, and kernel by kernel."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.harness.records import Result

_BURST_SECONDS = 0.01
_PATIENCE_SECONDS = 0.1  # for all calls of one pass, beyond the three that a median needs


@dataclasses.dataclass
class Pass:
    launch: Callable[[], Any]
    wait: Callable[[Any], Any]  # for what `launch` returned
    memory_bytes: Callable[[], int]
    burst: int = 1  # the fewest calls in a row that the wall clock is read around

    def seconds(self, calls: int = 1) -> float:
        """For each of `calls` in a row, launched without waiting as a training loop does."""
        began = time.perf_counter()
        for _ in range(calls - 1):
            self.launch()
        self.wait(self.launch())
        return (time.perf_counter() - began) / calls


def fill_in(results: Mapping[str, Result], passes: Mapping[str, Sequence[Pass]]) -> None:
    """Times each contender's passes, into its result."""
    # CUPTI slows launches from its first use on, so all of the wall clock's readings come first.
    for name, its_passes in passes.items():
        results[name].wall_us = [round(1e6 * _wall_seconds(p), 1) for p in its_passes]
        results[name].memory_bytes = [p.memory_bytes() for p in its_passes]
    for name, its_passes in passes.items():
        result = results[name]
        calls = [_median_call(*pair) for pair in zip(its_passes, result.wall_us, strict=True)]
        result.device_us = [round(_total(call), 2) for call in calls]
        if result.role == "ours" and len(calls) > 1:  # a whole step has thousands
            result.kernels = [[kernel[:60], round(us, 2)] for kernel, us in calls[-1]]


def _wall_seconds(work: Pass) -> float:
    work.seconds()
    calls = max(work.burst, round(_BURST_SECONDS / work.seconds()))
    return statistics.median(work.seconds(calls) for _ in range(3))


def _median_call(work: Pass, wall_us: float) -> list[tuple[str, float]]:
    repeats = min(9, max(3, int(1e6 * _PATIENCE_SECONDS / wall_us)))
    calls = sorted((kernel_times(work) for _ in range(repeats)), key=_total)
    return calls[(repeats - 1) // 2]


def _total(call: list[tuple[str, float]]) -> float:
    return sum(us for _, us in call)


def kernel_times(work: Pass) -> list[tuple[str, float]]:
    """Each kernel's name and microseconds, in one call."""
    # The CUPTI hook behind Mosaic's profiler sees every kernel in the process, torch's too.
    from jax._src.lib import mosaic_gpu

    cupti = mosaic_gpu._mosaic_gpu_ext
    cupti._cupti_init()
    work.seconds()
    return [(name, 1000 * ms) for name, ms in cupti._cupti_get_timings(False)]
