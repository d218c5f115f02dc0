"""Chooses between a launch's kernels and XLA, once the program's device is known."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.interpreters import mlir

from jaxdeform._mosaic import compat
from jaxdeform._runtime import sharding
from jaxdeform._runtime.device import Device, target_gpu
from jaxdeform._runtime.launch import Launch, launch_p

DTYPES = ("float32", "bfloat16", "float16")


def why_no_kernels(platform: str, device: Device, dtypes: Sequence[jnp.dtype] = ()) -> str | None:
    """Why the kernels cannot run, if they cannot."""
    if not has_kernels(platform):
        return f"they need an NVIDIA GPU, and this program is for {platform}"
    if device.capability < compat.OLDEST_CAPABILITY:
        needed, found = ("{}.{}".format(*c) for c in (compat.OLDEST_CAPABILITY, device.capability))
        return f"on JAX {jax.__version__} they need compute capability {needed}, not {found}"
    for dtype in dtypes:
        if dtype.name not in DTYPES:
            return f"they take float32, bfloat16 and float16, not {dtype}"
    return None


def has_kernels(platform: str) -> bool:
    return platform == "cuda"


def _why_not_this_program(ctx: Any, launch: Launch) -> str | None:
    if any(is_symbolic_dim(size) for aval in ctx.avals_in for size in aval.shape):
        return "they need fixed sizes, and this program has symbolic ones"
    if ctx.module_context.lowering_parameters.for_export and not launch.kernels:
        return "they are built for one kind of card, and an exported program may meet any"
    return None


def _lower(ctx: Any, *values: Any, launch: Launch, platform: str | None) -> Any:
    platform = platform or next(p for p in ctx.module_context.platforms if p != "cuda")
    gpu = target_gpu(ctx)
    device = (launch.kernels and launch.kernels.device) or Device.of(gpu)
    reason = why_no_kernels(platform, device, [aval.dtype for aval in ctx.avals_in])
    reason = reason or _why_not_this_program(ctx, launch)
    if reason and launch.kernels:
        raise ValueError(
            f'{launch.op.name} got implementation="pallas", but the kernels cannot run: {reason}.'
        )
    if reason and platform in ("cuda", "rocm"):
        _warn_once(f"jaxdeform is using XLA, since its kernels cannot run: {reason}.")

    takes_xla = reason or any(aval.size == 0 for aval in ctx.avals_in)
    shardable = launch.shardable(len(ctx.avals_in), len(ctx.avals_out))
    meshes = [aval.sharding.mesh for aval in ctx.avals_in if aval.sharding.mesh.explicit_axes]
    if meshes and not takes_xla:
        with jax.sharding.use_abstract_mesh(meshes[0]), compat.compiling_for(gpu):
            return mlir.lower_fun(shardable.on_explicit_mesh)(ctx, *values)

    ctx = ctx.replace(avals_in=_unsharded(ctx.avals_in), avals_out=_unsharded(ctx.avals_out))
    with sharding.without_mesh():
        if takes_xla:
            return mlir.lower_fun(launch.on_xla)(ctx, *values)
        if sharding.spans_devices(ctx):
            return mlir.lower_fun(shardable.on_automatic_mesh)(ctx, *values)
        # Pallas keeps a kernel's body, and so the tracers whose shapes that reads. None is used.
        with jax.enable_x64(False), jax.check_tracer_leaks(False), compat.compiling_for(gpu):
            return mlir.lower_fun(functools.partial(launch.on_kernels, device))(ctx, *values)


def _unsharded(avals: Sequence[Any]) -> list[ShapedArray]:
    return [ShapedArray(aval.shape, aval.dtype) for aval in avals]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def register() -> None:
    sharding.needs_devices(launch_p)
    for platform in ("cuda", None):
        mlir.register_lowering(launch_p, functools.partial(_lower, platform=platform), platform)
