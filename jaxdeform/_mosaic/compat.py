"""Every difference between the JAX versions that we support."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

# Before JAX 0.11, Mosaic starts every kernel with instructions that came with Hopper.
OLDEST_CAPABILITY = (7, 5) if jax.__version_info__ >= (0, 11) else (9, 0)

# JAX 0.12 refuses a kernel that may write to an input, unless the ref is declared read-only.
READ_ONLY = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))  # type: ignore[arg-type]

# Before JAX 0.12, XLA gets a grouped convolution's kernel gradient wrong on a mesh of two axes.
PARTITIONS_GROUPED_CONVOLUTIONS = jax.__version_info__ >= (0, 12)
