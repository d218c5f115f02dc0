"""A route is one way to run a pass. A `select` lists those that it has, and `choose` takes one."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

from jaxdeform._runtime.device import Device


class Route:
    """A frozen dataclass of what a route's kernels need to know, beside their arrays' shapes."""

    name: ClassVar[str]

    @property
    def shared_bytes(self) -> int:
        """The most that a block takes: `shared_memory.size` of the lists that its kernels use."""
        return 0


def choose(device: Device, *candidates: tuple[Any, bool]) -> Any:
    """The first route that fits the card and pays, unless the device has one `forced`.

    A candidate is a `Route`, or None if that cannot take the call, and whether it pays.
    """
    able = [(route, pays) for route, pays in candidates if route and fits(route, device)]
    forced = [route for route, _ in able if route.name == device.forced]
    return (forced or [route for route, pays in able if pays])[0]


def fits(route: Route, device: Device) -> bool:
    return route.shared_bytes <= device.shared_memory


def names(config: Any) -> Iterator[str]:
    """Those of the routes in a `Config`."""
    pieces = (getattr(config, field.name) for field in dataclasses.fields(config))
    return (piece.name for piece in pieces if isinstance(piece, Route))
