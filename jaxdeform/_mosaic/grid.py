"""Launches a kernel on a one-dimensional grid of blocks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdeform._mosaic import memory, registers, shared_memory, warp
from jaxdeform._mosaic.buffers import own_buffers
from jaxdeform._mosaic.loops import loop, while_any
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP
from jaxdeform._shapes.indexing import cdiv

_COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    # Kernels that use shared memory place their own barriers.
    unsafe_no_auto_barriers=True,
)


@dataclasses.dataclass(frozen=True)
class Residency:
    blocks: int  # that share a multiprocessor
    multiprocessors: int
    warpgroups: int = 1  # of a block, which has several only if it is alone


def run(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    threads: int,
    warpgroups: int = 1,
    items_per_thread: int = 1,
    scratch: Sequence[Any] = (),
) -> Any:
    """Calls `body(thread, *inputs, outputs, *scratch)` on refs. `thread` counts through all blocks.

    The last block may count past `threads`. `inputs` are pytrees of arrays; `outputs` is a pytree
    of `ShapeDtypeStruct`s, and last of any arrays to be changed in place, and comes back as arrays.
    With `items_per_thread`, one real thread stands for that many, unrolled, so that a short body's
    loads can overlap.
    """

    @functools.wraps(body)
    def numbered(block: Array, warpgroup: Array, *refs: Any) -> None:
        first = (block * (items_per_thread * warpgroups) + warpgroup) * WARPGROUP
        first += registers.thread_index()
        for item in range(items_per_thread):
            body(first + item * warpgroups * WARPGROUP, *refs)

    blocks = cdiv(threads, items_per_thread * warpgroups * WARPGROUP)
    _check_index(blocks * items_per_thread * warpgroups * WARPGROUP)
    return run_blocks(
        numbered, inputs, outputs, blocks=blocks, warpgroups=warpgroups, scratch=scratch
    )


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
    _check_index(max(blocks, *(math.prod(a.shape) for a in arrays + types)))

    def flat_body(block: Array, warpgroup: Array, *refs: Ref) -> None:
        ins, outs = refs[: len(arrays)], refs[len(arrays) : len(arrays) + len(types)]
        shared = refs[len(arrays) + len(types) :]
        trees = *jax.tree.unflatten(in_tree, ins), jax.tree.unflatten(out_tree, outs)
        with registers.in_a_kernel():
            body(block, warpgroup, *trees, *shared)

    if in_place := [t for t in types if isinstance(t, Array)]:
        call = kernel_in_place(
            flat_body, body.__name__, types[: -len(in_place)], blocks, warpgroups, scratch
        )
        return jax.tree.unflatten(out_tree, call(arrays, in_place))
    call = kernel(flat_body, body.__name__, types, blocks, warpgroups, scratch)
    return jax.tree.unflatten(out_tree, call(*arrays))


def run_resident(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    blocks: int,
    scratch: Sequence[Any],
    residency: Residency,
) -> Any:
    """`run_blocks`, with so many blocks at once on a multiprocessor.

    Mosaic lets ptxas use all the registers that one block could have, and in a long kernel it does.
    So the blocks that are to share a multiprocessor are launched as one, each with its own barrier
    and `shared_memory.array`s, and loop over the grid.
    """
    if (warpgroups := residency.warpgroups) > 1:
        assert residency.blocks == 1
        return run_blocks(
            body, inputs, outputs, blocks=blocks, warpgroups=warpgroups, scratch=scratch
        )
    launched = min(blocks, residency.multiprocessors)
    stride = launched * residency.blocks

    @functools.wraps(body)
    def together(block: Array, warpgroup: Array, *refs: Any) -> None:
        first, count = warpgroup * launched + block, len(refs) - len(scratch)

        def run_next(i: Array, _: None) -> None:
            shared = (ref.at[warpgroup] for ref in refs[count:])
            body(first + i * stride, 0, *refs[:count], *shared)
            shared_memory.barrier()

        loop(lax.div(blocks + stride - 1 - first, stride), run_next, None)

    copies = [plgpu.SMEM((residency.blocks, *array.shape), array.dtype) for array in scratch]
    return run_blocks(
        together, inputs, outputs, blocks=launched, warpgroups=residency.blocks, scratch=copies
    )


def run_warps(
    body: Callable[..., None],
    inputs: Sequence[Any],
    output: Any,
    *,
    items: int,
    counter: Array,
    scratch: Sequence[Any],
    residency: Residency,
    most_extra: int = 0,
    extra: Callable[..., Array] | None = None,
) -> Any:
    """Calls `body(item, *inputs, output, *scratch)` in a warp, for items of unequal work.

    Warpgroups share a multiprocessor as in `run_resident`. A warp takes the next item when it is
    done with one, from a `counter` that starts at zero. It may get an item past the last.

    If `extra(*inputs)` finds more items as the kernel runs, those go first, and count up to -1.
    """
    launched = min(cdiv(items + most_extra, warp.IN_A_WARPGROUP), residency.multiprocessors)
    warps = launched * residency.blocks * warp.IN_A_WARPGROUP
    _check_index(items + most_extra + 2 * warps)

    @functools.wraps(body)
    def take_turns(block: Array, warpgroup: Array, ins: Any, outs: Any, *shared: Ref) -> None:
        (out, counter), lane = outs, warp.lane()
        first = -extra(*ins) if extra else 0

        def run_item(item: Array) -> Array:
            # ptxas would wait at once for an atomic whose address all lanes share.
            following = memory.fetch_add(counter, lane, 0 * lane + 1, lane == 0)
            body(item, *ins, out, *(ref.at[warpgroup] for ref in shared))
            warp.sync()
            return first + warps + warp.shuffle(following, 0)

        own = first + warp.index(warpgroup * launched + block)
        while_any(lambda item: item < items, run_item, own)

    copies = [plgpu.SMEM((residency.blocks, *array.shape), array.dtype) for array in scratch]
    options: Any = {"blocks": launched, "warpgroups": residency.blocks, "scratch": copies}
    return run_blocks(take_turns, (inputs,), (output, counter), **options)[0]


def kernel(
    body: Callable[..., None],
    name: str,
    types: Sequence[jax.ShapeDtypeStruct],
    blocks: int,
    warpgroups: int,
    scratch: Sequence[Any],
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
    )


def kernel_in_place(
    body: Callable[..., None],
    name: str,
    types: Sequence[jax.ShapeDtypeStruct],
    blocks: int,
    warpgroups: int,
    scratch: Sequence[Any],
) -> Callable[..., Sequence[Array]]:
    """`kernel`, as a function of the inputs, and of more outputs as they are at the start."""
    mesh = plgpu.Mesh(
        grid=(blocks,), grid_names=("block",), num_threads=warpgroups, thread_name="warpgroup"
    )

    # On JAX 0.10 only `pl.kernel` can close over refs, and only `plgpu.kernel` takes our scratch.
    def launch(arrays: Sequence[Array], in_place: Sequence[Array]) -> list[Array]:
        changed = list(map(jax.new_ref, in_place))

        def closed(*refs: Ref) -> None:
            place = lax.axis_index("block"), lax.axis_index("warpgroup")
            scoped = functools.partial(body, *place, *refs, *changed)
            # Even with no scratch: Pallas twice retraces all that is outside a scope.
            pl.run_scoped(scoped, *scratch, collective_axes="warpgroup")

        # XLA can fuse a kernel with slices of its operands or results, as in a loop, and then
        # forgets that a result is also the array that it starts from.
        call = pl.kernel(closed, types, mesh=mesh, name=name, compiler_params=_COMPILER_PARAMS)
        return own_buffers([*call(*own_buffers(arrays)), *map(jax.freeze, changed)])

    return launch


def _check_index(largest: int) -> None:
    if largest >= 2**31:
        raise ValueError(
            f"One example needs an index of {largest:,}, but the kernels count to 2**31. "
            'Split it, or pass implementation="xla".'
        )
