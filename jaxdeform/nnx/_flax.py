"""Flax's NNX, which uses JAX's internals and so imports only beside some versions of it."""

import re

import flax
import jax


def advice(jax_version: str, flax_version: str) -> str:
    """What to install, given that these two do not work together."""
    too_old = tuple(map(int, re.findall(r"\d+", flax_version)[:3])) < (0, 12, 10)
    upgrade = ' "flax>=0.12.10"' if too_old else ""
    if jax_version == "0.12.2":
        command = f'pip install "jax==0.12.1"{upgrade}'
        remedy = f"Run `{command}`, with JAX's CUDA extra if you use one"
    elif too_old:
        remedy = f"Run `pip install{upgrade}`"
    else:
        remedy = 'Upgrade Flax, or go back to a pair that works: "jax==0.12.1" "flax==0.12.12"'
    return (
        f"Flax {flax_version} cannot import its NNX beside JAX {jax_version}. {remedy}. The "
        "functions and jaxdeform.linen do not need NNX."
    )


try:
    from flax import nnx
except (AttributeError, ImportError, TypeError) as error:
    raise ImportError(advice(jax.__version__, flax.__version__)) from error

__all__ = ["nnx"]
