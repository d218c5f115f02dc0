"""Cards that are not here: XLA and ptxas compile for them, but nothing can run."""

import functools

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdeform._runtime import device

CARDS = {
    "V100": device.V100,
    "T4": device.T4,
    "A100": device.A100,
    "RTX3090": device.RTX3090,
    "L4": device.L4,
    "H100": device.H100,
    "B200": device.B200,
    "RTX5090": device.RTX5090,
}
# The shared memory that one block may have, from the CUDA programming guide.
KILOBYTES = {"V100": 96, "T4": 64, "A100": 163, "H100": 227, "B200": 227}
KILOBYTES |= dict.fromkeys(["RTX3090", "L4", "RTX5090"], 99)


@functools.cache
def gpus(name, count=1):
    (major, minor), shared = CARDS[name].capability, 1024 * KILOBYTES[name]
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    target = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {name}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {CARDS[name].multiprocessors}
          shared_memory_per_block_optin: {shared}
          shared_memory_per_core: {shared + 1024}
          shared_memory_per_block: 49152
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: 1024
          registers_per_block_limit: 65536
          registers_per_core_limit: 65536
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          # XLA's cost model divides by these. Nothing that is tested depends on them.
          fpus_per_core: 128
          clock_rate_ghz: 1.5
          memory_bandwidth: 1000000000000
          l2_cache_size: 40000000
          device_memory_size: 16000000000
        }}
    """
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=layout
    ).devices


def on_card(name, arrays):
    """The types of these arrays, placed on a card."""
    sharding = NamedSharding(Mesh(gpus(name), ("card",)), PartitionSpec())
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays)
