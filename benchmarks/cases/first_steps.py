"""The wait for a model's first training step, in a new process: cold, and with JAX's cache."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time

import jax

from benchmarks.cases import models, steps
from benchmarks.harness.measure import Run
from benchmarks.harness.records import OURS, Result


@dataclasses.dataclass
class FirstStep:
    """A result's `wall_us` is tracing and lowering alone, the cold wait, and the cached wait."""

    model: str  # among `steps.CASES`

    def measure(self, run: Run) -> dict[str, Result]:
        results = {}
        for side in OURS, "plain Flax":
            with tempfile.TemporaryDirectory() as cache:
                (lowering, cold), (_, cached) = (
                    self._in_a_process(side, run, cache) for _ in range(2)
                )
            waits = [round(1e6 * seconds) for seconds in (lowering, cold, cached)]
            results[side] = Result("ours" if side == OURS else "peer", wall_us=[*waits])
        return results

    def _in_a_process(self, side: str, run: Run, cache: str) -> list[float]:
        command = [sys.executable, "-m", __name__, self.model, side, run.dtype]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        with run.alone():
            done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)


def seconds(model: steps.Model, side: str, dtype: str) -> tuple[float, float]:
    """Until the step is lowered, and until its first result is there."""
    layers = models.our_layers(None) if side == OURS else models.PLAIN_LAYERS
    step = jax.jit(steps.flax_step(model.build(dtype, layers)))
    arguments = jax.block_until_ready(jax.device_put(model.arguments(dtype)))
    began = time.perf_counter()
    lowered = step.lower(*arguments)
    lowering = time.perf_counter() - began
    jax.block_until_ready(lowered.compile()(*arguments))
    return lowering, time.perf_counter() - began


CASES = {name: FirstStep(name) for name in ("resnet-50", "detr-6-layers")}

if __name__ == "__main__":
    name, side, dtype = sys.argv[1:]
    print(json.dumps(seconds(steps.CASES[name].model, side, dtype)))
