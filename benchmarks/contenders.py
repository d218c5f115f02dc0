"""Implementations in JAX and in torch, behind one way to run, check and time them."""

import dataclasses
import functools
import importlib.util
import statistics
import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Arrays = Mapping[str, Array]
# A peer is to be beaten. A limit computes something cheaper, so its result is not checked.
Role = Literal["ours", "peer", "limit", "other"]

# Threads compile side by side, but take turns in Python's part of it.
_tracing = threading.Lock()


def compiled(function: Callable[..., Any], *args: Any, options: Any = None) -> Any:
    with _tracing:
        lowered = jax.jit(function).lower(*args)
    return lowered.compile(options)


@dataclasses.dataclass
class Pass:
    """A forward, or a forward and backward, pass that is ready to run."""

    run: Callable[[], Any]  # launches the work, and waits for it
    results: Callable[[], dict[str, Array]]  # the output "y" and each gradient, channels last
    scratch_bytes: Callable[[], int]

    def kernel_times(self, repeats: int = 9) -> list[tuple[str, float]]:
        """Each kernel's name and microseconds, in the call whose total is the median."""
        # The CUPTI hook behind Mosaic's profiler sees every kernel in the process, torch's too.
        from jax._src.lib import mosaic_gpu

        cupti = mosaic_gpu._mosaic_gpu_ext
        self.run()
        calls = []
        for _ in range(repeats):
            cupti._cupti_init()
            self.run()
            calls.append([(name, 1000 * ms) for name, ms in cupti._cupti_get_timings(False)])
        totals = [sum(time for _, time in call) for call in calls]
        return calls[totals.index(statistics.median_low(totals))]


@dataclasses.dataclass
class Jax:
    role: Role
    function: Callable[..., Array]
    compiler_options: dict[str, Any] | None = None
    tolerance: float | None = None  # in place of the dtype's

    def prepare(self, arrays: Arrays, cotangent: Array | None) -> Pass:
        def passes(arrays: Arrays, cotangent: Array | None) -> dict[str, Array]:
            if cotangent is None:
                return {"y": self.function(**arrays)}
            y, pullback = jax.vjp(lambda arrays: self.function(**arrays), arrays)
            return {"y": y, **pullback(cotangent)[0]}

        program = compiled(passes, arrays, cotangent, options=self.compiler_options)

        def run() -> dict[str, Array]:
            return jax.block_until_ready(program(arrays, cotangent))

        return Pass(run, run, lambda: program.memory_analysis().temp_size_in_bytes)


@dataclasses.dataclass
class Torch:
    """`function` takes and returns tensors whose axes are permuted as `layouts` says, by name."""

    role: Role
    function: Callable[..., Any]
    layouts: Mapping[str, tuple[int, ...]]
    contiguous: bool = True  # False keeps the memory channels last
    dtype: str | None = None  # for all tensors, in place of the arrays' own
    tolerance: float | None = None

    def prepare(self, arrays: Arrays, cotangent: Array | None) -> Pass:
        import torch

        # JAX's default precision for float32 products is TF32.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = True

        def to_torch(name: str, array: Array) -> Any:
            tensor = torch.from_dlpack(array).permute(self._layout(name, array.ndim))
            if self.dtype:
                tensor = tensor.to(getattr(torch, self.dtype))
            return tensor.contiguous() if self.contiguous else tensor

        def to_jax(name: str, tensor: Any) -> Array:
            back = np.argsort(self._layout(name, tensor.ndim)).tolist()
            tensor = tensor.detach().permute(back).contiguous()
            torch.cuda.synchronize()
            return jnp.from_dlpack(tensor)

        inputs = {
            n: to_torch(n, a).requires_grad_(cotangent is not None) for n, a in arrays.items()
        }
        incoming = None if cotangent is None else to_torch("y", cotangent)

        def run() -> dict[str, Any]:
            results = {"y": self.function(**inputs)}
            if incoming is not None:
                gradients = torch.autograd.grad(results["y"], list(inputs.values()), incoming)
                results.update(zip(inputs, gradients, strict=True))
            torch.cuda.synchronize()
            return results

        def scratch_bytes() -> int:
            torch.cuda.reset_peak_memory_stats()
            _held = run()
            return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

        return Pass(run, lambda: {n: to_jax(n, t) for n, t in run().items()}, scratch_bytes)

    def _layout(self, name: str, ndim: int) -> tuple[int, ...]:
        return self.layouts.get(name, tuple(range(ndim)))


@dataclasses.dataclass
class Problem:
    """A case's inputs, and all who take it on. `op` takes them by name, and `implementation`."""

    arrays: Arrays
    op: Callable[..., Array]
    others: dict[str, Jax | Torch]
    # For an op that is bound by memory: how many times the backward pass needs each input moved.
    # It writes a gradient for it, and may have to read it too.
    backward_moves: int | None = None
    # Peers' times from a separate run on an H100. They count on no other card.
    quoted: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)


def with_atomics(op: Callable[..., Array], depth: int) -> dict[str, Jax | Torch]:
    """`reproducible=False`, if that changes the route for groups of `depth` channels."""
    atomics = Jax("other", functools.partial(op, reproducible=False))
    return {"with atomics": atomics} if depth <= 8 else {}


def with_torch_positions(
    function: Callable[..., Any], layouts: Any, dtype: str, **more: Any
) -> Torch:
    """A peer that keeps positions in its input's dtype.

    In bfloat16 such a peer cannot train, so it gets float16. Even then many samples land in the
    wrong cell, and the check can only catch a mix-up of axes, which is off by more than one.
    """
    if dtype == "float32":
        return Torch("peer", function, layouts, tolerance=0.05, **more)
    return Torch("peer", function, layouts, dtype="float16", tolerance=0.75, **more)


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)
