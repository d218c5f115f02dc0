"""Hopper's copies of whole tiles to shared memory, and the barriers that count them."""

from typing import Any

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdeform._mosaic import tiles
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.tiles import ATOM, LINE, Tile
from jaxdeform._shapes.indexing import Index


def array(count: int, rows: int, vectors: int, dtype: DTypeLike) -> Any:
    """`Tile.array`, as a pair of refs to one memory: for `Tile`s, and for `copy`."""
    width = tiles.width(dtype)
    swizzled = plgpu.TilingTransform((ATOM, LINE * width)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    matrices = plgpu.SMEM((count, rows, vectors * width), dtype, transforms=swizzled)
    return plgpu.RefUnion(Tile.array(count, rows, vectors, dtype), matrices)


def copy(source: Ref, row: Array, vector: Index, refs: Any, k: Array, barriers: Ref) -> None:
    """Starts to fill tile `k` from this corner of a matrix, and then arrives at barrier `k`."""
    _, matrices = refs
    rows, columns = matrices.shape[1:]
    first = vector * tiles.width(source.dtype)
    source = source.at[pl.ds(pl.multiple_of(row, ATOM), rows), pl.ds(first, columns)]
    plgpu.copy_gmem_to_smem(source, matrices.at[k], barriers.at[k])


def arrive(barriers: Ref, k: Array) -> None:
    plgpu.barrier_arrive(barriers.at[k])


def wait(barriers: Ref, k: Array) -> None:
    """Until barrier `k` has had all of its arrivals once more."""
    plgpu.barrier_wait(barriers.at[k])
