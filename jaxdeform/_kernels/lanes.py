"""Indexed memory access and lane exchange for Pallas Mosaic GPU, which has neither.

All inline PTX is here. With `ptx.py`, this also holds every difference between JAX versions.

A warpgroup has 128 lanes, which are CUDA threads. A `(128,)` array holds a number a lane, and a
`(128, width)` array a short vector a lane. Memory is addressed flat, in units of that vector, so
its alignment is known. A negative index means "outside": it reads zeros and writes nothing.

The first line of a function's docstring is its meaning in `jax.numpy`. The tests swap those
meanings in, and so run the kernels' bodies on a CPU.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import backend
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from jaxdeform._kernels import ptx
from jaxdeform._runtime.chunks import apart
from jaxdeform._shapes.indexing import Index, cdiv

Ref = Any

WARPGROUP, VECTOR_BYTES = ptx.WARPGROUP, ptx.VECTOR_BYTES
WARP = 32
# Stays negative when any valid index is added to it.
OUTSIDE = -(2**31)
OLDEST_GPU = (8, 0) if jax.__version_info__ >= (0, 11) else (9, 0)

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


def capability() -> tuple[int, int]:
    """The compute capability that Mosaic compiles for: the default GPU's, or Hopper's if none."""
    device = backend.get_default_device()
    major, minor = getattr(device, "compute_capability", "9.0").split(".")
    return int(major), int(minor)


def multiprocessors() -> int:
    """How many the default GPU has, or an H100 if there is none."""
    return getattr(backend.get_default_device(), "core_count", 132)


def run(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    lanes: int,
    warpgroups: int = 1,
    turns: int = 1,
) -> Any:
    """Calls `body(lane, *inputs, outputs)` on refs, with `lane` counting through all blocks.

    The last block may count past `lanes`. `inputs` are pytrees of arrays; `outputs` is a pytree of
    `ShapeDtypeStruct`s or `Zeros`, and comes back as arrays. A block shares an L1 cache.
    A thread takes `turns` of the lanes, unrolled, so that a short body's reads can overlap.
    """

    @functools.wraps(body)
    def numbered(block: Array, warpgroup: Array, *refs: Any) -> None:
        first = (block * (turns * warpgroups) + warpgroup) * WARPGROUP + iota()
        for turn in range(turns):
            body(first + turn * warpgroups * WARPGROUP, *refs)

    blocks = cdiv(lanes, turns * warpgroups * WARPGROUP)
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
        kernel = zeroed_grid(flat_body, body.__name__, types, blocks, warpgroups)
    else:
        kernel = grid(flat_body, body.__name__, types, blocks, warpgroups, scratch)
    return jax.tree.unflatten(out_tree, kernel(*arrays))


def grid(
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


def zeroed_grid(
    body: Callable[..., None],
    name: str,
    types: Sequence[jax.ShapeDtypeStruct | Zeros],
    blocks: int,
    warpgroups: int,
) -> Callable[..., Sequence[Array]]:
    """`grid`, with `Zeros` among the outputs, where they come last."""
    mesh = plgpu.Mesh(
        grid=(blocks,), grid_names=("block",), num_threads=warpgroups, thread_name="warpgroup"
    )

    # On JAX 0.10 only `pl.kernel` can close over refs, and only `plgpu.kernel` takes our scratch.
    def launch(*arrays: Array) -> list[Array]:
        zeros = [jax.new_ref(jnp.zeros(t.shape, t.dtype)) for t in types if isinstance(t, Zeros)]
        others = list(types[: -len(zeros)])

        def kernel(*refs: Ref) -> None:
            body(lax.axis_index("block"), lax.axis_index("warpgroup"), *refs, *zeros)

        # XLA can fuse a kernel with slices of its operands or results, as in a loop, and then
        # forgets that a result is also the zeros that it starts from.
        call = pl.kernel(kernel, others, mesh=mesh, name=name, compiler_params=_COMPILER_PARAMS)
        return apart([*call(*apart(arrays)), *map(jax.freeze, zeros)])

    return launch


def iota() -> Array:
    """jnp.arange(128)"""

    def thread() -> ir.Value:
        return ptx.to_register([arith.remui(mgpu.thread_idx(), mgpu.c(WARPGROUP, ptx.integer(32)))])

    return ptx.per_lane(thread, (), jnp.int32)


def zeros(width: int | None = None, dtype: DTypeLike = jnp.float32) -> Array:
    """jnp.zeros((128, width), dtype), or a number a lane if there is no width."""
    shape = ptx.lane_shape(width)
    return plgpu.layout_cast(jnp.zeros(shape, dtype), ptx.lane_layout(shape))


def take(
    ref: Ref,
    at: Array,
    width: int | None = None,
    *,
    shift: int = 0,
    where: Array | None = None,
    prefetch: bool = True,
) -> Array:
    """jnp.where(where, ref.reshape(-1, width)[at + shift], 0), or a number a lane if no width.

    `where` defaults to `at >= 0`. A `shift` is folded into the instruction, and costs nothing.
    With `prefetch`, a miss in the L2 cache fetches the whole 128-byte line, for other lanes.
    """
    instruction = "ld.global.nc" + ".L2::128B" * prefetch

    def load(ref: ir.Value, at: ir.Value, where: ir.Value) -> ir.Value:
        register = ir.VectorType.get((width or 1,), ir.MemRefType(ref.type).element_type)
        words = []
        for access in ptx.Access.all(ref, at, shift, register):
            n = access.words
            clear = " ".join(f"mov.b{access.bits} ${k}, 0;" for k in range(n))
            words += ptx.asm(
                f"{clear} @${n + 1} {instruction}{access.suffix} {access.slots(0)}, [${n}];",
                results=[ptx.integer(access.bits)] * n,
                operands=[access.address, *ptx.elements(where)],
            )
        return vector.bitcast(register, ptx.to_register(words))

    where = at >= 0 if where is None else where
    return ptx.per_lane(load, (ptx.Input(ref), at, where), ref.dtype, width)


def put(
    ref: Ref,
    at: Array,
    values: Array,
    *,
    shift: int = 0,
    where: Array | None = None,
    streaming: bool = False,
) -> None:
    """ref.reshape(-1, width)[at + shift] = values, in the lanes `where`, as for `take`.

    The caches give up `streaming` values first, and so keep what the kernel is still reading.
    """

    def store(ref: ir.Value, at: ir.Value, where: ir.Value, register: ir.Value) -> None:
        for access in ptx.Access.all(ref, at, shift, register.type):
            ptx.asm(
                f"@$1 st.global{'.cs' * streaming}{access.suffix} [$0], {access.slots(2)};",
                operands=[access.address, *ptx.elements(where), *access.words_of(register)],
                side_effects=True,
            )

    where = at >= 0 if where is None else where
    ptx.per_lane(store, (ptx.Output(ref), at, where, values.astype(ref.dtype)))


def add(ref: Ref, at: Array, values: Array) -> None:
    """ref.reshape(-1, width)[at] += values, in float32, atomically and in no fixed order.

    Before Hopper the width must be one.
    """

    def reduce(ref: ir.Value, at: ir.Value, where: ir.Value, register: ir.Value) -> None:
        for access in ptx.Access.all(ref, at, 0, register.type):
            suffix = access.suffix.replace("b32", "f32")
            ptx.asm(
                f"@$1 red.relaxed.gpu.global.add{suffix} [$0], {access.slots(2)};",
                operands=[access.address, *ptx.elements(where), *access.words_of(register)],
                side_effects=True,
            )

    ptx.per_lane(reduce, (ptx.Output(ref), at, at >= 0, values))


def set_bits(ref: Ref, at: Array, bits: Array, where: Array) -> None:
    """ref.ravel()[at] |= bits, in the lanes `where`, atomically."""

    def reduce(ref: ir.Value, at: ir.Value, where: ir.Value, bits: ir.Value) -> None:
        (access,) = ptx.Access.all(ref, at, 0, bits.type)
        ptx.asm(
            "@$1 red.relaxed.gpu.global.or.b32 [$0], $2;",
            operands=[access.address, *ptx.elements(where), *ptx.elements(bits)],
            side_effects=True,
        )

    ptx.per_lane(reduce, (ptx.Output(ref), at, where, bits))


def count_bits(words: Array) -> Array:
    """lax.population_count(words)"""

    def count(word: ir.Value) -> ir.Value:
        word32 = ptx.integer(32)
        return ptx.to_register(
            ptx.asm("popc.b32 $0, $1;", results=[word32], operands=ptx.elements(word))
        )

    return ptx.per_lane(count, (words,), jnp.int32)


def sum_in_slots(slots: int, width: int, body: Callable[[Ref], None]) -> list[Array]:
    """body(ref := jax.new_ref(jnp.zeros((slots, 128, width)))); list(ref[...])

    The sums are in shared memory, and a block must be one warpgroup.
    """

    def scoped(ref: Ref) -> list[Array]:
        for slot in range(slots):
            ref[slot] = zeros(width)
        body(ref)
        layout = ptx.lane_layout((WARPGROUP, width))
        return [plgpu.layout_cast(ref[slot], layout) for slot in range(slots)]

    memory = plgpu.SMEM((slots, WARPGROUP, width), jnp.float32)
    return pl.run_scoped(scoped, memory, collective_axes="warpgroup")


def add_to_slot(ref: Ref, slot: Array, values: Array, factor: Array, where: Array) -> None:
    """ref[slot, iota()] += values * factor[:, None], in the lanes `where`."""
    width = values.shape[1]
    sums, suffix = f"{{{', '.join(f's{k}' for k in range(width))}}}", f".v{width}" * (width > 1)
    code = (
        f"{{ .reg .f32 s<{width}>; .reg .b32 at; mad.lo.s32 at, $2, {4 * WARPGROUP * width}, $0; "
        + "".join(f"mov.f32 s{k}, 0.0; " for k in range(width))
        + f"@$1 ld.shared{suffix}.f32 {sums}, [at]; "
        + "".join(f"fma.rn.f32 s{k}, ${k + 4}, $3, s{k}; " for k in range(width))
        + f"@$1 st.shared{suffix}.f32 [at], {sums}; }}"
    )

    def update(ref: ir.Value, lane: ir.Value, *numbers: ir.Value) -> None:
        (access,) = ptx.Access.all(ref, lane, 0, numbers[-1].type)
        operands = [ptx.shared_address(access.address)]
        operands += [element for number in numbers for element in ptx.elements(number)]
        ptx.asm(code, operands=operands, side_effects=True)

    ptx.per_lane(update, (ptx.Output(ref), iota(), where, slot, factor, values))


def widen(values: Array) -> Array:
    """values.astype(jnp.float32)"""
    if values.dtype != jnp.bfloat16 or values.ndim == 1 or values.shape[1] % 2:
        return values.astype(jnp.float32)

    # One instruction a number. LLVM's own conversion takes three for every two.
    def convert(register: ir.Value) -> ir.Value:
        numbers = []
        for pair in ptx.words(register, 32):
            for code in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;"):
                numbers += ptx.asm(code, results=[ir.F32Type.get()], operands=[pair])
        return ptx.to_register(numbers)

    return ptx.per_lane(convert, (values,), jnp.float32, values.shape[1])


def pack(numbers: Sequence[Array]) -> Array:
    """jnp.stack(numbers, axis=1)"""

    def join(*registers: ir.Value) -> ir.Value:
        return ptx.to_register([ptx.elements(register)[0] for register in registers])

    return ptx.per_lane(join, numbers, numbers[0].dtype, len(numbers))


def unpack(values: Array) -> list[Array]:
    """list(values.T)"""

    def split(register: ir.Value) -> list[ir.Value]:
        return [ptx.to_register([element]) for element in ptx.elements(register)]

    return ptx.per_lane(split, (values,), [values.dtype] * values.shape[1])


def choose(where: Array, a: Array, b: Array) -> Array:
    """jnp.where(where[:, None], a, b), a word at a time."""

    def select(where: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        pairs = zip(ptx.words(a, 32), ptx.words(b, 32), strict=True)
        words = [arith.select(ptx.elements(where)[0], first, second) for first, second in pairs]
        return vector.bitcast(a.type, ptx.to_register(words))

    return ptx.per_lane(select, (where, a, b), a.dtype, a.shape[1])


def share(values: Array, member: Index, team: int) -> Array:
    """values[iota() // team * team + member], for teams of a power of two lanes, up to a warp.

    Each lane may name its own member.
    """
    return _shuffle("idx", values, member, team)


def swap(values: Array, bits: int) -> Array:
    """values[iota() ^ bits], within a warp."""
    return _shuffle("bfly", values, bits, WARP)


def longest(counts: Array) -> Array:
    """counts.max(), as the bound of a loop whose extra turns do nothing and which has no barrier.

    Each warp gets the maximum of its own lanes, and so leaves the loop as soon as it can.
    """

    @plgpu.inline_mgpu(
        arg_types=(ptx.lane_layout(counts.shape),),
        return_type=plgpu.ShapeDtypeStruct((), counts.dtype, layout=ptx.SCALAR),
    )
    def reduce(_: Any, counts: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (largest,) = ptx.asm(
            "redux.sync.max.s32 $0, $1, 0xffffffff;",
            results=[ptx.integer(32)],
            operands=ptx.elements(counts.registers.item()),
            side_effects=True,
        )
        return mgpu.FragmentedArray.splat(largest, (), is_signed=True)

    return reduce(counts)


def loop(count: Index, step: Callable[[Array, Any], Any], state: Any) -> Any:
    """lax.fori_loop(0, count, step, state), for every loop in a kernel.

    The counter is hidden from LLVM, whose loop passes in JAX 0.11.2 can turn `i // 9 == 0` into
    `i == 0`. ptxas sees through the barrier, and so still optimises the loop.
    """
    return lax.fori_loop(0, count, lambda i, state: step(lax.optimization_barrier(i), state), state)


def _shuffle(mode: str, values: Array, source: Index, team: int) -> Array:
    def shuffle(register: ir.Value, source: ir.Value) -> ir.Value:
        source = ptx.elements(source)[0] if isinstance(source.type, ir.VectorType) else source
        word = ptx.asm(
            f"shfl.sync.{mode}.b32 $0, $1, $2, {(WARP - team) << 8 | 31}, 0xffffffff;",
            results=[ptx.integer(32)],
            operands=[*ptx.words(register, 32), source],
            side_effects=True,
        )
        return vector.bitcast(register.type, ptx.to_register(word))

    width = values.shape[1] if values.ndim == 2 else None
    return ptx.per_lane(shuffle, (values, jnp.asarray(source, jnp.int32)), values.dtype, width)
