"""Chooses between a launch's kernels and XLA, once the program's device is known."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.interpreters import mlir

from jaxdeform._mosaic import compat, target
from jaxdeform._runtime import sharding
from jaxdeform._runtime.device import T4, Device, target_gpus
from jaxdeform._runtime.launch import Launch, launch_p

# Mosaic assembles every kernel for the first card that it sees. This list holds that card.
_assembled_for: list[Any] = []


def why_no_kernels(platform: str, device: Device) -> str | None:
    """Why the kernels cannot run, if they cannot."""
    if not has_kernels(platform):
        return f"they need an NVIDIA GPU, and this program is for {platform}"
    found = "{}.{}".format(*device.capability)
    if device.capability < T4.capability:
        return f"they need a card of compute capability 7.5, such as a T4, or newer, not {found}"
    if device.capability < compat.OLDEST_CAPABILITY:
        return (
            f"on a card of compute capability {found} they need JAX 0.11, not {jax.__version__}. "
            "Upgrade JAX, on Python 3.12 or later"
        )
    return None


def has_kernels(platform: str) -> bool:
    return platform == "cuda"


def _why_not_this_program(ctx: Any, launch: Launch) -> str | None:
    for aval in ctx.avals_in:
        if aval.dtype.name not in launch.op.dtypes:
            return f"they take {', '.join(launch.op.dtypes)}, not {aval.dtype}"
    if any(is_symbolic_dim(size) for aval in ctx.avals_in for size in aval.shape):
        return "they need fixed sizes, and this program has symbolic ones"
    if ctx.module_context.lowering_parameters.for_export and not launch.kernels:
        return "they are built for one kind of card, and an exported program may meet any"
    return launch.op.why_no_kernels(ctx.avals_in[0])


def _why_not_these_cards(gpus: Sequence[Any]) -> str | None:
    kinds = {gpu.compute_capability: gpu.device_kind for gpu in (*_assembled_for, *gpus)}
    if len(kinds) < 2:
        return None
    return (
        "a process can build them for one kind of card, and this one uses "
        f"{' and '.join(kinds.values())}. Give each kind a process, with CUDA_VISIBLE_DEVICES"
    )


def _lower(ctx: Any, *values: Any, launch: Launch, platform: str | None) -> Any:
    platform = platform or next(p for p in ctx.module_context.platforms if p != "cuda")
    gpus = target_gpus(ctx)
    gpu = gpus[0] if gpus else None
    device = (launch.kernels and launch.kernels.device) or Device.of(gpu)
    reason = why_no_kernels(platform, device)
    reason = reason or _why_not_this_program(ctx, launch) or _why_not_these_cards(gpus)
    if reason and launch.kernels:
        raise ValueError(
            f'{launch.op.name} got implementation="pallas", but the kernels cannot run: {reason}.'
        )
    if reason and platform in ("cuda", "rocm"):
        _warn_once(f"jaxdeform is using XLA, since its kernels cannot run: {reason}.")

    takes_xla = reason or any(aval.size == 0 for aval in ctx.avals_in)
    if not takes_xla:
        _assembled_for[:] = _assembled_for or gpus[:1]
    building = target.building_for(gpu, device.capability)
    shardable = launch.shardable(len(ctx.avals_in), len(ctx.avals_out))
    meshes = [aval.sharding.mesh for aval in ctx.avals_in if aval.sharding.mesh.explicit_axes]
    if meshes and not takes_xla:
        with jax.sharding.use_abstract_mesh(meshes[0]), building:
            return mlir.lower_fun(shardable.on_explicit_mesh)(ctx, *values)

    ctx = ctx.replace(avals_in=_unsharded(ctx.avals_in), avals_out=_unsharded(ctx.avals_out))
    with sharding.without_mesh():
        if takes_xla:
            return mlir.lower_fun(launch.on_cpu if platform == "cpu" else launch.on_xla)(
                ctx, *values
            )
        if sharding.spans_devices(ctx):
            return mlir.lower_fun(shardable.on_automatic_mesh)(ctx, *values)
        # Pallas keeps a kernel's body, and so the tracers whose shapes that reads. None is used.
        with jax.enable_x64(False), jax.check_tracer_leaks(False), building, _no_collections():
            return mlir.lower_fun(functools.partial(launch.on_kernels, device))(ctx, *values)


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A kernel is thousands of equations that all stay alive. Python's garbage collector would
    spend a fifth of the time on going over them again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _unsharded(avals: Sequence[Any]) -> list[ShapedArray]:
    return [ShapedArray(aval.shape, aval.dtype) for aval in avals]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def register() -> None:
    sharding.needs_devices(launch_p)
    for platform in ("cuda", None):
        mlir.register_lowering(launch_p, functools.partial(_lower, platform=platform), platform)
