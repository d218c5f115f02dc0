"""What a `select` may know about the GPU, and where that comes from."""

import dataclasses
from typing import Any

import jax
from jax.extend import backend

# The kilobytes of shared memory that one block may have, from the CUDA programming guide. Other
# cards from Ampere on, among them every RTX, have 99 or more.
_KILOBYTES = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}
_MOST_BYTES = 1024 * max(_KILOBYTES.values())
THREADS_TO_FILL = 2**18  # as many as a large GPU holds at once


@dataclasses.dataclass(frozen=True)
class Device:
    """A card, and what is asked of it.

    Attributes:
      mosaic_bound: the most shared memory that Mosaic allows, which is that of JAX's first device.
      forced: the name of a route that `routes.choose` is to take wherever it can.
    """

    capability: tuple[int, int]
    multiprocessors: int
    mosaic_bound: int = _MOST_BYTES
    forced: str | None = None

    @classmethod
    def of(cls, gpu: Any) -> "Device":
        """Describes a `jax.Device`. For None it gives an H100, which Mosaic too then assumes."""
        if gpu is None:
            return H100
        bound = getattr(jax.local_devices()[0], "shared_memory_per_block_optin", _MOST_BYTES)
        return cls(_parse(gpu.compute_capability), gpu.core_count, bound)

    @property
    def has_mma(self) -> bool:
        """Whether it has `mma.m16n8k16`, bfloat16, tf32 and `cp.async`, which a T4 lacks."""
        return self.capability >= (8, 0)

    @property
    def is_hopper(self) -> bool:
        """No other card has `wgmma`."""
        return self.capability == (9, 0)

    @property
    def shared_memory(self) -> int:
        """The bytes that one block may have."""
        return min(1024 * _KILOBYTES.get(self.capability, 99), self.mosaic_bound)

    def posing_as(self, capability: str) -> "Device":
        """This card, taking the routes of a compute capability such as "8.0"."""
        return dataclasses.replace(self, capability=_parse(capability))


V100 = Device((7, 0), 80)
T4 = Device((7, 5), 40)
A100 = Device((8, 0), 108)
RTX3090 = Device((8, 6), 82)
L4 = Device((8, 9), 58)
H100 = Device((9, 0), 132)
B200 = Device((10, 0), 148)
RTX5090 = Device((12, 0), 170)


def default_gpu() -> Any:
    """JAX's default device, if it is an NVIDIA GPU."""
    return _if_cuda(backend.get_default_device())


def default_device() -> Device:
    return Device.of(default_gpu())


def target_gpus(ctx: Any) -> list[Any]:
    """The NVIDIA GPUs that a lowering may be for. Where it names none, the default one, if any."""
    context = ctx.module_context
    named = getattr(context.axis_context, "device_assignment", None)
    # Inside a `shard_map` the mesh may be abstract, and only the back end knows its devices.
    devices = named or (context.backend.devices() if context.backend else ())
    return list(filter(_if_cuda, devices)) or list(filter(None, [default_gpu()]))


def _if_cuda(device: Any) -> Any:
    """AMD's GPUs have a `compute_capability` too, such as "gfx942"."""
    return device if getattr(device, "compute_capability", "")[:1].isdigit() else None


def _parse(capability: str) -> tuple[int, int]:
    major, minor = map(int, capability.split("."))
    return major, minor
