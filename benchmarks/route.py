"""Which card's kernels the benchmark asks for."""

from typing import Any

from jaxdeform._kernels import lanes


def kernels(capability: str | None) -> Any:
    """The `implementation` for this card's kernels, or for those of a capability such as "8.0"."""
    if capability:
        lanes.capability = lambda: tuple(map(int, capability.split(".")))  # type: ignore[assignment, return-value]
    return "pallas"
