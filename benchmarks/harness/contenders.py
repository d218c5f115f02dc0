"""Implementations in JAX, torch and CuPy, behind one way to compile, check and run them.

`prepare` needs only shapes, and runs beside other processes. What it returns takes the arrays, and
is called with the GPU to itself.
"""

import dataclasses
import functools
import importlib.util
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.harness import torch_runtime
from benchmarks.harness.records import Role
from benchmarks.harness.timing import Pass

# The inputs by name. "y" is the output, or among inputs its cotangent; other results are gradients.
Arrays = Mapping[str, Any]
# From the arrays: what to check, and the passes to time.
Ready = Callable[[Arrays], tuple[list[Arrays], list[Pass]]]

_CONSTANT = {"boxes", "segment_ids"}  # inputs that get no gradient, as in training

# Threads compile side by side, but take turns in Python's part of it.
_tracing = threading.Lock()


def compiled(
    function: Callable[..., Any], *args: Any, autotune: bool = True, overlap: bool = True
) -> Any:
    """With `overlap`, a kernel may start early and wait, which summed times count twice."""
    with _tracing:
        lowered = jax.jit(function).lower(*args)
    # Level 3 tries the same candidates as the default, without comparing their outputs.
    options = {"xla_gpu_autotune_level": 3 if autotune else 0}
    return lowered.compile(options | ({} if overlap else {"xla_gpu_enable_pdl": False}))


def forward(function: Callable[..., Array], arrays: Arrays) -> Arrays:
    return {"y": function(**_inputs(arrays))}


def with_backward(function: Callable[..., Array], arrays: Arrays) -> Arrays:
    inputs = _inputs(arrays)
    y, pullback = jax.vjp(lambda varying: function(**inputs | varying), without_constants(inputs))
    return {"y": y, **pullback(arrays["y"])[0]}


def without_constants(arrays: Arrays) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if name not in _CONSTANT}


def _inputs(arrays: Arrays) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if name != "y"}


def installed(package: str) -> bool:
    return importlib.util.find_spec(package.removesuffix("-core")) is not None  # fla-core is `fla`


@dataclasses.dataclass
class Jax:
    role: Role
    function: Callable[..., Array]
    # "alone" is for a choice with one good candidate, where one disturbed reading would ruin it.
    autotune: Literal["beside others", "alone", "never"] = "beside others"

    def prepare(self, shapes: Arrays, pool: Executor) -> Ready:
        def compile_pass(which: Any) -> Any:
            function = functools.partial(which, self.function)
            return compiled(function, shapes, autotune=self.autotune != "never", overlap=False)

        # In this order, the forward pass finds the autotuner's choices made.
        def compile_both() -> list[Any]:
            return [compile_pass(with_backward), compile_pass(forward)][::-1]

        programs = compile_both if self.autotune == "alone" else pool.submit(compile_both).result

        def ready(arrays: Arrays) -> tuple[list[Arrays], list[Pass]]:
            passes = [self._pass(program, arrays) for program in programs()]
            return [p.launch() for p in passes], passes

        return ready

    @staticmethod
    def _pass(program: Any, arrays: Arrays) -> Pass:
        scratch = program.memory_analysis().temp_size_in_bytes
        return Pass(functools.partial(program, arrays), jax.block_until_ready, lambda: scratch)


@dataclasses.dataclass
class Torch:
    """A peer that is timed on its own layouts. Getting there and back is checked, and not timed."""

    function: Callable[..., Any]
    arrange: Callable[..., Sequence[Any]]  # from our inputs by name, to the function's arguments
    channels_first: bool = True  # the order of its output's axes
    dtype: str | None = None  # to time it in, in place of the case's
    # For one that rounds positions or sums to 16 bits, and so cannot be right in them.
    check_in_float32: bool = False
    role: Role = "peer"

    def prepare(self, shapes: Arrays, pool: Executor) -> Ready:
        def warm_up() -> None:
            tensors = {name: torch_runtime.random(array.shape) for name, array in shapes.items()}
            for work in self._passes(tensors, shapes):
                work.seconds()
            if self.check_in_float32:
                self._results(tensors, shapes)

        warmed = pool.submit(torch_runtime.warm_up, warm_up)

        def ready(arrays: Arrays) -> tuple[list[Arrays], list[Pass]]:
            warmed.result()
            torch_runtime.best_settings()
            tensors = {name: torch_runtime.from_jax(array) for name, array in arrays.items()}
            results = self._results(tensors, shapes).items()
            checked = {name: torch_runtime.to_jax(t, shapes[name].dtype) for name, t in results}
            return [checked], self._passes(tensors, shapes)

        return ready

    def _cast(self, tensors: Arrays, shapes: Arrays, dtype: str | None = None) -> dict[str, Any]:
        dtype = dtype or self.dtype or jnp.dtype(shapes["y"].dtype).name
        return {name: torch_runtime.cast(t, dtype).detach() for name, t in tensors.items()}

    def _cotangent(self, y: Any, ours: Any) -> Any:
        """Laid out in memory as the output is."""
        return y.detach().clone().copy_(ours.movedim(-1, 1) if self.channels_first else ours)

    def _results(self, tensors: Arrays, shapes: Arrays) -> Arrays:
        import torch

        tensors = self._cast(tensors, shapes, "float32" if self.check_in_float32 else None)
        inputs = _require_gradients(tensors)
        y = self.function(*self.arrange(**_inputs(tensors)))
        gradients = torch.autograd.grad(y, [*inputs.values()], self._cotangent(y, tensors["y"]))
        y = y.movedim(1, -1) if self.channels_first else y
        return {"y": y, **dict(zip(inputs, gradients, strict=True))}

    def _passes(self, tensors: Arrays, shapes: Arrays) -> list[Pass]:
        import torch

        tensors = self._cast(tensors, shapes)
        _require_gradients(tensors)
        arranged = self.arrange(**_inputs(tensors))
        constants = [tensor.detach() for tensor in arranged]
        arguments = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in arranged]
        leaves = [tensor for tensor in arguments if tensor.requires_grad]
        cotangent = self._cotangent(self.function(*constants), tensors["y"])

        def both() -> Any:
            y = self.function(*arguments)
            return y, torch.autograd.grad(y, leaves, cotangent)

        launches = functools.partial(self.function, *constants), both
        return [torch_runtime.as_pass(launch) for launch in launches]


def _require_gradients(tensors: Arrays) -> dict[str, Any]:
    """Marks the inputs that get one, in place, and returns them."""
    return {name: t.requires_grad_() for name, t in without_constants(_inputs(tensors)).items()}


@dataclasses.dataclass
class Cupy:
    """A peer with no gradients, and so one pass. It has no bfloat16, and gets float32."""

    function: Callable[..., Any]
    role: Role = "peer"

    def prepare(self, shapes: Arrays, pool: Executor) -> Ready:
        import cupy

        def wait(_: Any) -> None:
            cupy.cuda.get_current_stream().synchronize()

        zeros = {name: cupy.zeros(a.shape, "float32") for name, a in _inputs(shapes).items()}
        warmed = pool.submit(lambda: wait(self.function(**zeros)))

        def ready(arrays: Arrays) -> tuple[list[Arrays], list[Pass]]:
            warmed.result()
            wide = {name: np.asarray(a, np.float32) for name, a in _inputs(arrays).items()}
            launch = functools.partial(self.function, **jax.tree.map(cupy.asarray, wide))
            y = jnp.asarray(launch().get().astype(shapes["y"].dtype))
            return [{"y": y}], [Pass(launch, wait, lambda: scratch_bytes(launch))]

        def scratch_bytes(launch: Callable[[], Any]) -> int:
            memory = cupy.cuda.MemoryPool()
            with cupy.cuda.using_allocator(memory.malloc):
                _held = launch()
            return memory.total_bytes() - memory.used_bytes()

        return ready


Contender = Jax | Torch | Cupy


def with_torch_positions(function: Any, arrange: Any, dtype: str) -> Torch:
    """A peer that keeps positions in its input's dtype. It gets float16 in place of bfloat16."""
    if dtype == "float32":
        return Torch(function, arrange)
    return Torch(function, arrange, dtype="float16", check_in_float32=True)


@dataclasses.dataclass
class Problem:
    """A case's inputs, and all who take it on. `op` takes them by name, and `implementation`."""

    inputs: Callable[[], Arrays]
    op: Callable[..., Array]
    others: dict[str, Contender]  # "our XLA" joins them, if they do not have it
    # For an op that is bound by memory: how many times the backward pass needs each input moved.
    # It writes a gradient for it, and may have to read it too.
    backward_moves: int | None = None
