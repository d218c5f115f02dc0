"""Launches a kernel on a one-dimensional grid of blocks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdeform._mosaic import registers
from jaxdeform._mosaic.buffers import own_buffers
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._shapes.indexing import cdiv

_COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    # Kernels that use shared memory place their own barriers.
    unsafe_no_auto_barriers=True,
)


@dataclasses.dataclass(frozen=True)
class Zeros:
    """The type of an output that starts as zeros."""

    shape: tuple[int, ...]
    dtype: DTypeLike


def run(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    threads: int,
    warpgroups: int = 1,
    items_per_thread: int = 1,
) -> Any:
    """Calls `body(thread, *inputs, outputs)` on refs, with `thread` counting through all blocks.

    The last block may count past `threads`. `inputs` are pytrees of arrays; `outputs` is a pytree
    of `ShapeDtypeStruct`s or `Zeros`, and comes back as arrays. With `items_per_thread`, one real
    thread stands for that many, unrolled, so that a short body's loads can overlap.
    """

    @functools.wraps(body)
    def numbered(block: Array, warpgroup: Array, *refs: Any) -> None:
        first = (block * (items_per_thread * warpgroups) + warpgroup) * WARPGROUP
        first += registers.thread_index()
        for item in range(items_per_thread):
            body(first + item * warpgroups * WARPGROUP, *refs)

    blocks = cdiv(threads, items_per_thread * warpgroups * WARPGROUP)
    return run_blocks(numbered, inputs, outputs, blocks=blocks, warpgroups=warpgroups)


def run_blocks(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    blocks: int,
    warpgroups: int = 1,
    scratch: Sequence[Any] = (),
) -> Any:
    """Calls `body(block, warpgroup, *inputs, outputs, *scratch)` in each block's warpgroups."""
    arrays, in_tree = jax.tree.flatten(inputs)
    types, out_tree = jax.tree.flatten(outputs)
    largest = max(blocks * warpgroups * WARPGROUP, *(math.prod(a.shape) for a in arrays + types))
    if largest >= 2**31:
        raise ValueError(
            f"One example needs an index of {largest:,}, but the kernels count to 2**31. "
            'Split it, or pass implementation="xla".'
        )

    def flat_body(block: Array, warpgroup: Array, *refs: Ref) -> None:
        ins, outs = refs[: len(arrays)], refs[len(arrays) : len(arrays) + len(types)]
        shared = refs[len(arrays) + len(types) :]
        trees = *jax.tree.unflatten(in_tree, ins), jax.tree.unflatten(out_tree, outs)
        body(block, warpgroup, *trees, *shared)

    if any(isinstance(t, Zeros) for t in types):
        call = kernel_on_zeros(flat_body, body.__name__, types, blocks, warpgroups)
    else:
        call = kernel(flat_body, body.__name__, types, blocks, warpgroups, scratch)
    return jax.tree.unflatten(out_tree, call(*arrays))


def kernel(
    body: Callable[..., None],
    name: str,
    types: Sequence[jax.ShapeDtypeStruct],
    blocks: int,
    warpgroups: int,
    scratch: Sequence[Any],
    interpret: Any = None,
) -> Callable[..., Sequence[Array]]:
    """for block, warpgroup in np.ndindex(blocks, warpgroups): body(block, warpgroup, *refs)"""
    return plgpu.kernel(
        lambda *refs: body(lax.axis_index("block"), lax.axis_index("warpgroup"), *refs),
        out_type=tuple(types),
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=_COMPILER_PARAMS,
        interpret=interpret,
    )


def kernel_on_zeros(
    body: Callable[..., None],
    name: str,
    types: Sequence[jax.ShapeDtypeStruct | Zeros],
    blocks: int,
    warpgroups: int,
) -> Callable[..., Sequence[Array]]:
    """`kernel`, with `Zeros` among the outputs, where they come last."""
    mesh = plgpu.Mesh(
        grid=(blocks,), grid_names=("block",), num_threads=warpgroups, thread_name="warpgroup"
    )

    # On JAX 0.10 only `pl.kernel` can close over refs, and only `plgpu.kernel` takes our scratch.
    def launch(*arrays: Array) -> list[Array]:
        zeros = [jax.new_ref(jnp.zeros(t.shape, t.dtype)) for t in types if isinstance(t, Zeros)]
        others = list(types[: -len(zeros)])

        def closed(*refs: Ref) -> None:
            body(lax.axis_index("block"), lax.axis_index("warpgroup"), *refs, *zeros)

        # XLA can fuse a kernel with slices of its operands or results, as in a loop, and then
        # forgets that a result is also the zeros that it starts from.
        call = pl.kernel(closed, others, mesh=mesh, name=name, compiler_params=_COMPILER_PARAMS)
        return own_buffers([*call(*own_buffers(arrays)), *map(jax.freeze, zeros)])

    return launch
