import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

# What `git clone` takes to fetch this project: its URL, or the path of a copy that you uploaded.
REPOSITORY = ""

SOURCE = Path("..")  # a checkout's own environment has everything already
if not (SOURCE / "jaxdeform" / "__init__.py").exists():
    SOURCE = Path("jaxdeform-source")
    if not SOURCE.exists():
        if not REPOSITORY:
            raise RuntimeError("Set REPOSITORY, above, to the URL of jaxdeform's git repository.")
        subprocess.run(["git", "clone", "--quiet", "--depth=1", REPOSITORY, SOURCE], check=True)
    jax_extra = ""
    if shutil.which("nvidia-smi"):  # the CUDA plugin has to be upgraded along with JAX
        jax_extra = "[cuda13]" if importlib.util.find_spec("jax_cuda13_plugin") else "[cuda12]"
    packages = [f"jax{jax_extra}", "flax", f"./{SOURCE}[notebooks]"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-qU", *packages], check=True)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves GPU memory for torch

import jax
import jax.numpy as jnp

import jaxdeform as jd

probe = jax.jit(jd.deform_conv).lower(jnp.ones((8, 8)), jnp.ones((8, 1)), jnp.ones((1, 8, 8)))
KERNELS = "mosaic_gpu" in probe.as_text()
print(f"jaxdeform {jd.__version__} and JAX {jax.__version__} on {jax.devices()[0].device_kind}")
if KERNELS:
    print("The Pallas kernels are running.")
else:
    print("XLA is running: the same results, more slowly.")
    print("The kernels need an NVIDIA GPU from Ampere on, such as an A100 or an L4, but not a T4.")
