"""What a `select` may know about the GPU, and where that comes from."""

import dataclasses
from typing import Any

from jax.extend import backend


@dataclasses.dataclass(frozen=True)
class Device:
    capability: tuple[int, int]
    multiprocessors: int

    @classmethod
    def of(cls, gpu: Any) -> "Device":
        """Describes a `jax.Device`. For None it gives an H100, which Mosaic too then assumes."""
        return H100 if gpu is None else cls(_parse(gpu.compute_capability), gpu.core_count)

    @property
    def is_hopper(self) -> bool:
        """No other card has `wgmma`."""
        return self.capability == (9, 0)

    @property
    def shared_memory(self) -> int:
        """The bytes that one block may have, from the CUDA programming guide."""
        return 1024 * {(8, 0): 163, (9, 0): 227, (10, 0): 227}.get(self.capability, 99)

    def posing_as(self, capability: str) -> "Device":
        """This card, taking the routes of a compute capability such as "8.0"."""
        return dataclasses.replace(self, capability=_parse(capability))


V100 = Device((7, 0), 80)
T4 = Device((7, 5), 40)
A100 = Device((8, 0), 108)
L4 = Device((8, 9), 58)
H100 = Device((9, 0), 132)
B200 = Device((10, 0), 148)


def default_gpu() -> Any:
    """JAX's default device, if it is an NVIDIA GPU."""
    return _if_cuda(backend.get_default_device())


def default_device() -> Device:
    return Device.of(default_gpu())


def target_gpu(ctx: Any) -> Any:
    """The NVIDIA GPU that a lowering is for. Where it names none, the default one, if any."""
    context = ctx.module_context
    named = getattr(context.axis_context, "device_assignment", None)
    # Inside a `shard_map` the mesh may be abstract, and only the back end knows its devices.
    devices = named or (context.backend.devices() if context.backend else ())
    return next(filter(None, map(_if_cuda, devices)), None) or default_gpu()


def _if_cuda(device: Any) -> Any:
    """AMD's GPUs have a `compute_capability` too, such as "gfx942"."""
    return device if getattr(device, "compute_capability", "")[:1].isdigit() else None


def _parse(capability: str) -> tuple[int, int]:
    major, minor = map(int, capability.split("."))
    return major, minor
