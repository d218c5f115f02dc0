"""Runs torch beside JAX. torch is optional, so each function imports it."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.harness.timing import Pass

_warming_up = threading.Lock()


def device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def best_settings(autotune: bool = True) -> None:
    import torch

    # JAX's default precision for float32 products is TF32 too.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = autotune


def warm_up(run: Callable[[], Any]) -> None:
    """Loads and compiles what `run` needs. Call it from a thread that will time nothing.

    torch keeps cuDNN's choices for each thread. With both passes in this one, the choices for the
    timed calls are still open, and are made when no other process can disturb them.
    """
    with _warming_up:
        import torch

        best_settings(autotune=False)
        with torch.autograd.set_multithreading_enabled(False):
            run()
        wait()
        torch.cuda.empty_cache()


def wait(_: Any = None) -> None:
    """For torch's stream alone. CUDA refuses to wait for all while XLA's autotuner records one."""
    import torch

    if device() == "cuda":
        torch.cuda.current_stream().synchronize()


def as_pass(launch: Callable[[], Any], burst: int = 1) -> Pass:
    return Pass(launch, wait, lambda: scratch_bytes(launch), burst)


def scratch_bytes(launch: Callable[[], Any]) -> int:
    import torch

    torch.cuda.reset_peak_memory_stats()
    _held = launch()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def random(shape: tuple[int, ...]) -> Any:
    import torch

    return torch.rand(shape, device=device())


def cast(tensor: Any, dtype: Any) -> Any:
    import torch

    return tensor.to(getattr(torch, jnp.dtype(dtype).name))


def from_jax(array: Array) -> Any:
    import torch

    return torch.from_dlpack(array.block_until_ready())


def to_jax(tensor: Any, dtype: Any) -> Array:
    """By way of one axis, since JAX reads a layout into the strides of axes of length one."""
    flat = cast(tensor.detach(), dtype).contiguous().flatten()
    wait()
    return jnp.from_dlpack(flat).reshape(tuple(tensor.shape))


def channels_first(tensor: Any) -> Any:
    return tensor.movedim(-1, 1).contiguous()


def channels_last(tensor: Any) -> Any:
    """torch's order of axes, over memory that has the channels last."""
    return tensor.movedim(-1, 1)
