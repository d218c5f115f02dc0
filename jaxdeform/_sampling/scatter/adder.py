"""What the ways of adding up a tile have in common."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from jax import Array

from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._sampling.scatter.tiles import Tiles


class Round(NamedTuple):
    """A sample for each lane of a warp. Lists run over the axes."""

    valid: Array  # if not, the lane has another sample's position
    row: Array  # where its channels start, masked if it is not valid
    low: Sequence[Array]  # its first pixel, counted from the tile's
    fractions: Sequence[Array]
    weight: Any


class Piece(NamedTuple):
    """One vector of a pixel's sums."""

    pixel: Array  # in the tile
    vector: Array
    values: Array


class Task(NamedTuple):
    """What one warp is to add up, and its means."""

    tiles: Tiles
    slab: Array
    shared: Ref
    # `in_rounds(load, add, sums)` folds `add(round, load(round.row), sums)` over the rounds.
    in_rounds: Callable[[Callable[[Array], Any], Callable[[Round, Any, Any], Any], Any], Any]
    load: Callable[[Array, Array], Array]  # one vector of a row, or zeros for a masked row
    write: Callable[[list[Piece]], None]


@dataclasses.dataclass(frozen=True)
class Adder(abc.ABC):
    """Adds up a slab of a tile's channels, in float32."""

    name: ClassVar[str]
    loads_ahead: ClassVar[bool]  # by a round, which hides the wait but takes registers

    subwarp: Subwarp

    @property
    def slabs(self) -> int:
        return self.subwarp.slabs

    @abc.abstractmethod
    def array(self, tiles: Tiles) -> Any:
        """The type of a block's shared memory."""

    @abc.abstractmethod
    def add_up(self, task: Task) -> None: ...
