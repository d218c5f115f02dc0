"""The card that kernels are being built for, where instructions differ from card to card."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

# A user context is part of the key of JAX's caches, so no trace is reused for another card.
_before_ampere = jax.make_user_context(False)


@contextlib.contextmanager
def building_for(gpu: Any, capability: tuple[int, int]) -> Iterator[None]:
    """Has Mosaic emit code for a `jax.Device`, in the instructions of a compute capability.

    Mosaic asks for JAX's default device, not for the program's.
    """
    default = contextlib.nullcontext() if gpu is None else jax.default_device(gpu)
    with default, _before_ampere(capability < (8, 0)):
        yield


def is_before_ampere() -> bool:
    """Such a card, a T4 for one, has no `redux.sync`, `max.NaN` or `min.NaN`."""
    return _before_ampere.value
