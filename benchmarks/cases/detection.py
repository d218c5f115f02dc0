"""Cases and peers for `nms` and `assign`. They have one pass, and go by the wall clock, since
some peers wait for the host."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from scipy.optimize import linear_sum_assignment

import jaxdeform as jd
from benchmarks.harness import measure, timing, torch_runtime
from benchmarks.harness.contenders import compiled, installed
from benchmarks.harness.records import OUR_XLA, OURS, Result
from benchmarks.harness.timing import Pass


class Way(NamedTuple):
    work: Pass
    summary: Callable[[Any], np.ndarray]  # of its result: a number for each example, to be checked


def _in_jax(function: Callable[..., Any], arrays: Any, summary: Any) -> Way:
    program, arrays = compiled(function, *arrays, overlap=False), jax.device_put(arrays)
    scratch = program.memory_analysis().temp_size_in_bytes
    work = Pass(functools.partial(program, *arrays), jax.block_until_ready, lambda: scratch)
    return Way(work, lambda result: summary(*jax.device_get(result)))


def _in_torch(function: Callable[..., Any], arrays: Any, summary: Any) -> Way:
    tensors = [torch_runtime.from_jax(jnp.asarray(array)) for array in arrays]
    work = torch_runtime.as_pass(functools.partial(function, *tensors))
    return Way(work, lambda rows: summary([row.cpu().numpy() for row in rows]))


class Case(abc.ABC):
    """Its inputs are float32, whatever the run's dtype."""

    @abc.abstractmethod
    def ours(self, implementation: Any) -> Way: ...

    @abc.abstractmethod
    def peers(self) -> dict[str, Way]: ...

    def measure(self, run: measure.Run) -> dict[str, Result]:
        ways, oracle = {OURS: self.ours(run.kernels)}, self.ours("xla")
        ways |= {OUR_XLA: oracle, **self.peers()} if run.peers else {}
        results = {name: Result("ours" if name == OURS else "peer") for name in ways}
        passes = {}
        with run.alone():
            want = oracle.summary(oracle.work.launch())
            for name, (work, summary) in ways.items():
                with measure.noting_failure(results[name]):
                    got, passes[name] = summary(work.launch()), [work]
                    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
                    measure.judge(name, results[name], [("y", error)], 1e-5)
            timing.fill_in(results, passes)
        return results


@dataclasses.dataclass
class Nms(Case):
    """Twenty boxes crowd around each object of an 800x1344 image."""

    images: int
    count: int
    threshold: float

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        random, objects = np.random.default_rng(0), (self.images, self.count // 20, 1, 2)
        sides = np.exp(random.uniform(3, 6, objects))
        shifts, growth = random.standard_normal((2, *objects[:2], 20, 2))
        centres = random.uniform(0, (1344, 800), objects) + 0.1 * sides * shifts
        reach = sides * np.exp(0.15 * growth) / 2
        boxes = np.concatenate([centres - reach, centres + reach], -1).reshape(self.images, -1, 4)
        scores = random.random(boxes.shape[:2]).argsort() / self.count  # with no ties
        return boxes.astype(np.float32), scores.astype(np.float32)

    def ours(self, implementation: Any) -> Way:
        op = functools.partial(jd.nms, iou_threshold=self.threshold, implementation=implementation)
        return _in_jax(op, self.arrays, self.kept)

    def peers(self) -> dict[str, Way]:
        peers = {"jax.numpy": _in_jax(jax.vmap(self.whole_matrix), self.arrays, self.kept)}
        if installed("torchvision"):
            peers["torchvision"] = _in_torch(
                self.torchvision, self.arrays, lambda kept: np.array(list(map(np.sum, kept)))
            )
        return peers

    def kept(self, indices: np.ndarray, valid: np.ndarray) -> np.ndarray:
        return indices.sum(1, where=valid)

    def whole_matrix(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Drops what any kept box overlaps, over and over, until nothing changes."""
        order = jnp.argsort(scores, descending=True)
        x1, y1, x2, y2 = boxes[order].T
        width = jnp.minimum(x2[:, None], x2[None]) - jnp.maximum(x1[:, None], x1[None])
        height = jnp.minimum(y2[:, None], y2[None]) - jnp.maximum(y1[:, None], y1[None])
        both, areas = width.clip(0) * height.clip(0), (x2 - x1) * (y2 - y1)
        drops = jnp.triu(both / (areas[:, None] + areas[None] - both) > self.threshold, 1)
        kept, _ = lax.while_loop(
            lambda pair: jnp.any(pair[0] ^ pair[1]),
            lambda pair: (~jnp.any(drops & pair[0][:, None], 0), pair[0]),
            (order >= 0, order < 0),
        )
        return order, kept

    def torchvision(self, boxes: Any, scores: Any) -> list[Any]:
        from torchvision import ops

        return [ops.nms(*image, self.threshold) for image in zip(boxes, scores, strict=True)]


@dataclasses.dataclass
class Assign(Case):
    """A DETR's cost: five times the distance between boxes, less twice a class's probability."""

    problems: int
    queries: int
    targets: int

    @functools.cached_property
    def cost(self) -> np.ndarray:
        random = np.random.default_rng(0)
        queries = random.random((self.problems, self.queries, 1, 4))
        distances = abs(queries - random.random((self.problems, 1, self.targets, 4))).sum(-1)
        return (5 * distances - 2 * random.random(distances.shape) ** 4).astype(np.float32)

    def ours(self, implementation: Any) -> Way:
        op = functools.partial(jd.assign, implementation=implementation)
        targets = [np.arange(self.targets)] * self.problems
        return _in_jax(op, [self.cost], lambda rows, _: self.totals(rows, targets))

    def peers(self) -> dict[str, Way]:
        cost = jnp.asarray(self.cost)
        # A new array each time, since JAX would keep the host's copy.
        on_host = Pass(
            lambda: list(map(linear_sum_assignment, np.asarray(cost + 0))), len, lambda: 0
        )
        hungarian = jax.vmap(optax.assignment.hungarian_algorithm)
        peers = {
            "optax": _in_jax(hungarian, [self.cost], self.totals),
            "SciPy": Way(on_host, lambda pairs: self.totals(*zip(*pairs, strict=True))),
        }
        if installed("torch_linear_assignment"):
            from torch_linear_assignment import batch_linear_assignment

            peers["torch-hungarian"] = _in_torch(
                batch_linear_assignment, [self.cost], self.totals_by_row
            )
        return peers

    def totals(self, rows: Any, columns: Any) -> np.ndarray:
        triples = zip(self.cost, rows, columns, strict=True)
        return np.array([cost[i, j].sum(dtype=float) for cost, i, j in triples])

    def totals_by_row(self, columns: list[np.ndarray]) -> np.ndarray:
        """From each row's column, which is negative if it has none."""
        return self.totals([c >= 0 for c in columns], [c[c >= 0] for c in columns])


NMS = {
    "proposals": Nms(10, 2000, 0.7),
    "detections": Nms(16, 1000, 0.5),
    "dense": Nms(1, 20_000, 0.5),
}
ASSIGN = {
    "300x30": Assign(112, 300, 30),
    "900x100": Assign(28, 900, 100),
    "256x256": Assign(16, 256, 256),
}
