"""The threads of a block, which share a tile, be they one warpgroup or several."""

import dataclasses

from jax import Array

from jaxdeform._mosaic import registers, shared_memory, warp
from jaxdeform._mosaic.ptx import WARP, WARPGROUP
from jaxdeform._shapes.indexing import Index


@dataclasses.dataclass(frozen=True)
class Threads:
    warpgroups: int = 1
    warpgroup: Index = 0  # this thread's

    @property
    def count(self) -> int:
        return self.warpgroups * WARPGROUP

    @property
    def warps(self) -> int:
        return self.count // WARP

    def item(self, number: Index) -> Array:
        """This thread's, in a pass of that `number`, where each thread takes one item a pass."""
        return number * self.count + self.warpgroup * WARPGROUP + registers.thread_index()

    def warp_item(self, number: Index) -> Array:
        """The same, where each warp takes one."""
        return number * self.warps + warp.index(self.warpgroup)

    def barrier(self) -> None:
        if self.warpgroups > 1:
            shared_memory.block_barrier()
        else:  # other blocks may have been launched together with this one
            shared_memory.barrier()
