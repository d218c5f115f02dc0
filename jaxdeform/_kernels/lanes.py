"""Indexed memory access and lane exchange for Pallas Mosaic GPU, which has neither.

All inline PTX and every difference between JAX versions is here.

A warpgroup has 128 lanes, which are CUDA threads. A `(128,)` array holds a number a lane, and a
`(128, width)` array a short vector a lane. Memory is addressed flat, in units of that vector, so
its alignment is known. A negative index means "outside": it reads zeros and writes nothing.

The first line of a function's docstring is its meaning in `jax.numpy`. The tests swap those
meanings in, and so run the kernels' bodies on a CPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import backend
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

Ref = Any
Index = Array | int

WARPGROUP = 128
WARP = 32
VECTOR_BYTES = 16
# Stays negative when any valid index is added to it.
OUTSIDE = -(2**31)
OLDEST_GPU = (8, 0) if jax.__version_info__ >= (0, 11) else (9, 0)

_SCALAR = plgpu.Layout.WG_SPLAT(())
# JAX 0.12 refuses a kernel that may write to an input, unless the ref is declared read-only.
_READ = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))  # type: ignore[arg-type]
_COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    # Kernels that use shared memory place their own barriers.
    unsafe_no_auto_barriers=True,
)


def capability() -> tuple[int, int]:
    """The compute capability that Mosaic compiles for: the default GPU's, or Hopper's if none."""
    device = backend.get_default_device()
    major, minor = getattr(device, "compute_capability", "9.0").split(".")
    return int(major), int(minor)


def run(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    lanes: int,
    warpgroups: int = 1,
    zeroed: bool = False,
) -> Any:
    """Calls `body(lane, *inputs, outputs)` on refs, with `lane` counting through all blocks.

    The last block may count past `lanes`. `inputs` are pytrees of arrays; `outputs` is a pytree of
    `ShapeDtypeStruct`s, and comes back as arrays. They start as zeros if `zeroed`. A block's
    warpgroups share an L1 cache.
    """

    @functools.wraps(body)
    def numbered(block: Array, warpgroup: Array, *refs: Any) -> None:
        body((block * warpgroups + warpgroup) * WARPGROUP + iota(), *refs)

    blocks = -(-lanes // (warpgroups * WARPGROUP))
    return run_blocks(
        numbered, inputs, outputs, blocks=blocks, warpgroups=warpgroups, zeroed=zeroed
    )


def run_blocks(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    blocks: int,
    warpgroups: int = 1,
    scratch: Sequence[Any] = (),
    zeroed: bool = False,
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

    if zeroed:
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
    types: Sequence[jax.ShapeDtypeStruct],
    blocks: int,
    warpgroups: int,
) -> Callable[..., Sequence[Array]]:
    """`grid`, with outputs that start as zeros."""
    mesh = plgpu.Mesh(
        grid=(blocks,), grid_names=("block",), num_threads=warpgroups, thread_name="warpgroup"
    )

    # On JAX 0.10 only `pl.kernel` can close over refs, and only `plgpu.kernel` takes our scratch.
    def launch(*arrays: Array) -> list[Array]:
        outputs = [jax.new_ref(jnp.zeros(t.shape, t.dtype)) for t in types]

        def kernel(*refs: Ref) -> None:
            body(lax.axis_index("block"), lax.axis_index("warpgroup"), *refs, *outputs)

        # XLA can fuse a kernel with slices of its operands or results, as in a loop, and then
        # forgets that a result is also the zeros that the kernel adds to. Barriers prevent that.
        call = pl.kernel(kernel, (), mesh=mesh, name=name, compiler_params=_COMPILER_PARAMS)
        call(*lax.optimization_barrier(arrays))
        return lax.optimization_barrier([jax.freeze(output) for output in outputs])

    return launch


def iota() -> Array:
    """jnp.arange(128)"""

    def thread() -> ir.Value:
        return _to_register([arith.remui(mgpu.thread_idx(), mgpu.c(WARPGROUP, _int(32)))])

    return _per_lane(thread, (), jnp.int32)


def zeros(width: int | None = None, dtype: DTypeLike = jnp.float32) -> Array:
    """jnp.zeros((128, width), dtype), or a number a lane if there is no width."""
    return plgpu.layout_cast(jnp.zeros(_shape(width), dtype), _layout(_shape(width)))


def take(
    ref: Ref, at: Array, width: int | None = None, *, shift: int = 0, where: Array | None = None
) -> Array:
    """jnp.where(where, ref.reshape(-1, width)[at + shift], 0), or a number a lane if no width.

    `where` defaults to `at >= 0`. A `shift` is folded into the instruction, and costs nothing.
    """

    def load(ref: ir.Value, at: ir.Value, where: ir.Value) -> ir.Value:
        register = ir.VectorType.get((width or 1,), ir.MemRefType(ref.type).element_type)
        words = []
        for access in _Access.all(ref, at, shift, register):
            n = access.words
            clear = " ".join(f"mov.b{access.bits} ${k}, 0;" for k in range(n))
            words += _asm(
                f"{clear} @${n + 1} ld.global.nc{access.suffix} {access.slots(0)}, [${n}];",
                results=[_int(access.bits)] * n,
                operands=[access.address, *_elements(where)],
            )
        return vector.bitcast(register, _to_register(words))

    where = at >= 0 if where is None else where
    return _per_lane(load, (_Input(ref), at, where), ref.dtype, width)


def put(ref: Ref, at: Array, values: Array, *, shift: int = 0, where: Array | None = None) -> None:
    """ref.reshape(-1, width)[at + shift] = values, in the lanes `where`, as for `take`."""

    def store(ref: ir.Value, at: ir.Value, where: ir.Value, register: ir.Value) -> None:
        for access in _Access.all(ref, at, shift, register.type):
            _asm(
                f"@$1 st.global{access.suffix} [$0], {access.slots(2)};",
                operands=[access.address, *_elements(where), *access.words_of(register)],
                side_effects=True,
            )

    where = at >= 0 if where is None else where
    _per_lane(store, (_Output(ref), at, where, values.astype(ref.dtype)))


def add(ref: Ref, at: Array, values: Array) -> None:
    """ref.reshape(-1, width)[at] += values, in float32, atomically and in no fixed order.

    Before Hopper the width must be one.
    """

    def reduce(ref: ir.Value, at: ir.Value, where: ir.Value, register: ir.Value) -> None:
        for access in _Access.all(ref, at, 0, register.type):
            suffix = access.suffix.replace("b32", "f32")
            _asm(
                f"@$1 red.relaxed.gpu.global.add{suffix} [$0], {access.slots(2)};",
                operands=[access.address, *_elements(where), *access.words_of(register)],
                side_effects=True,
            )

    _per_lane(reduce, (_Output(ref), at, at >= 0, values))


def widen(values: Array) -> Array:
    """values.astype(jnp.float32)"""
    if values.dtype != jnp.bfloat16 or values.ndim == 1 or values.shape[1] % 2:
        return values.astype(jnp.float32)

    # One instruction a number. LLVM's own conversion takes three for every two.
    def convert(register: ir.Value) -> ir.Value:
        numbers = []
        for pair in _words(register, 32):
            for ptx in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;"):
                numbers += _asm(ptx, results=[ir.F32Type.get()], operands=[pair])
        return _to_register(numbers)

    return _per_lane(convert, (values,), jnp.float32, values.shape[1])


def pack(numbers: Sequence[Array]) -> Array:
    """jnp.stack(numbers, axis=1)"""

    def join(*registers: ir.Value) -> ir.Value:
        return _to_register([_elements(register)[0] for register in registers])

    return _per_lane(join, numbers, numbers[0].dtype, len(numbers))


def unpack(values: Array) -> list[Array]:
    """list(values.T)"""

    def split(register: ir.Value) -> list[ir.Value]:
        return [_to_register([element]) for element in _elements(register)]

    return _per_lane(split, (values,), [values.dtype] * values.shape[1])


def share(values: Array, member: Index, team: int) -> Array:
    """values[iota() // team * team + member], for teams of a power of two lanes, up to a warp."""
    return _shuffle("idx", values, member, team)


def swap(values: Array, bits: int) -> Array:
    """values[iota() ^ bits], within a warp."""
    return _shuffle("bfly", values, bits, WARP)


def longest(counts: Array) -> Array:
    """counts.max(), as the bound of a loop whose extra turns do nothing and which has no barrier.

    Each warp gets the maximum of its own lanes, and so leaves the loop as soon as it can.
    """

    @plgpu.inline_mgpu(
        arg_types=(_layout(counts.shape),),
        return_type=plgpu.ShapeDtypeStruct((), counts.dtype, layout=_SCALAR),
    )
    def reduce(_: Any, counts: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (largest,) = _asm(
            "redux.sync.max.s32 $0, $1, 0xffffffff;",
            results=[_int(32)],
            operands=_elements(counts.registers.item()),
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


def store_tile(ref: Ref, quarters: Sequence[Array]) -> None:
    """ref[...] = jnp.concatenate(quarters).reshape(64, 64), from four (128, 8) arrays."""
    layout = _tile_layout()

    @plgpu.inline_mgpu(
        arg_types=[_layout(quarter.shape) for quarter in quarters],
        return_type=plgpu.ShapeDtypeStruct(ref.shape, ref.dtype, layout=layout),
    )
    def stack(_: Any, *quarters: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = [quarter.registers.item() for quarter in quarters]
        return _fragments(registers, ref.shape, ref.dtype, layout)

    ref[...] = stack(*quarters)


def load_tile(ref: Ref) -> list[Array]:
    """list(ref[...].reshape(4, 128, 8)), of a (64, 64) ref."""
    layout, shape = _tile_layout(), (WARPGROUP, 8)

    @plgpu.inline_mgpu(
        arg_types=(layout,),
        return_type=[plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=_layout(shape))] * 4,
    )
    def unstack(_: Any, tile: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        return [_fragments([r], shape, ref.dtype, _layout(shape)) for r in tile.registers.flat]

    return unstack(plgpu.layout_cast(ref[...], layout))


def _shuffle(mode: str, values: Array, source: Index, team: int) -> Array:
    def shuffle(register: ir.Value, source: ir.Value) -> ir.Value:
        word = _asm(
            f"shfl.sync.{mode}.b32 $0, $1, $2, {(WARP - team) << 8 | 31}, 0xffffffff;",
            results=[_int(32)],
            operands=[*_words(register, 32), source],
            side_effects=True,
        )
        return vector.bitcast(register.type, _to_register(word))

    width = values.shape[1] if values.ndim == 2 else None
    return _per_lane(shuffle, (values, jnp.asarray(source, jnp.int32)), values.dtype, width)


class _Input:
    """Marks an argument of `_per_lane` as a ref."""

    type = _READ

    def __init__(self, ref: Ref) -> None:
        self.ref = ref


class _Output(_Input):
    type = plgpu.RefType()


def _per_lane(
    function: Callable[..., Any], args: Sequence[Any], dtype: Any = None, width: int | None = None
) -> Any:
    """Calls `function` on one lane's MLIR values. `dtype` is its result's, or a list, or None."""
    shape = _shape(width)
    layout = _layout(shape)

    @plgpu.inline_mgpu(
        arg_types=[a.type if isinstance(a, _Input) else _layout(a.shape) for a in args],
        return_type=jax.tree.map(lambda d: plgpu.ShapeDtypeStruct(shape, d, layout=layout), dtype),
    )
    def inline(_: Any, *values: Any) -> Any:
        result = function(*(v if isinstance(v, ir.Value) else v.registers.item() for v in values))
        return jax.tree.map(lambda d, r: _fragments([r], shape, d, layout), dtype, result)

    return inline(*(a.ref if isinstance(a, _Input) else a for a in args))


class _Access:
    """One instruction's share of a lane's vector: as much as stays aligned, up to 16 bytes."""

    def __init__(self, address: ir.Value, size: int, part: int) -> None:
        self.bits, self.words = min(8 * size, 32), max(size // 4, 1)
        self.suffix = f".v{self.words}.b32" if self.words > 1 else f".b{self.bits}"
        self.address = utils.getelementptr(address, [part * size], _int(8))
        self._first = part * self.words

    @classmethod
    def all(cls, ref: ir.Value, at: ir.Value, shift: int, register: ir.Type) -> list["_Access"]:
        size = _bits(register) // 8
        address = utils.memref_ptr(ref)
        for count in arith.extsi(_int(64), _elements(at)[0]), mgpu.c(shift, _int(64)):
            offset = arith.muli(count, mgpu.c(size, _int(64)))
            address = utils.getelementptr(address, [offset], _int(8))
        each = math.gcd(size, VECTOR_BYTES)
        return [cls(address, each, part) for part in range(size // each)]

    def slots(self, first: int) -> str:
        slots = ", ".join(f"${first + k}" for k in range(self.words))
        return "{" + slots + "}" if self.words > 1 else slots

    def words_of(self, register: ir.Value) -> list[ir.Value]:
        return _words(register, self.bits)[self._first : self._first + self.words]


def _asm(
    ptx: str,
    *,
    results: Sequence[ir.Type] = (),
    operands: Sequence[ir.Value],
    side_effects: bool = False,
) -> list[ir.Value]:
    letter = {"i1": "b", "i16": "h", "i32": "r", "f32": "f", "!llvm.ptr": "l"}
    constraints = [f"=&{letter[str(t)]}" for t in results] + [letter[str(v.type)] for v in operands]
    result_type: Any
    if len(results) == 1:
        result_type = results[0]
    else:
        result_type = llvm.StructType.get_literal(results) if results else None
    got = llvm.inline_asm(
        result_type, operands, ptx, ",".join(constraints), has_side_effects=side_effects
    )
    if len(results) == 1:
        return [got]
    return [llvm.extractvalue(t, got, [k]) for k, t in enumerate(results)]


def _shape(width: int | None) -> tuple[int, ...]:
    return (WARPGROUP,) if width is None else (WARPGROUP, width)


def _layout(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=math.prod(shape[1:])) if shape else _SCALAR


def _tile_layout() -> Any:
    """Eight lanes a row, in the tiled form that swizzled shared memory asks for."""
    return plgpu.Layout.TILED(plgpu.Tiling(((16, 64), (4, 64), (8,))), (-5,), (-3, -2), -1)


def _fragments(
    registers: Sequence[ir.Value], shape: tuple[int, ...], dtype: DTypeLike, layout: Any
) -> mgpu.FragmentedArray:
    array = np.empty(layout.to_mgpu().registers_shape(shape), dtype=object)
    for k, register in enumerate(registers):
        array.flat[k] = register
    signed = utils.is_signed(dtype)
    return mgpu.FragmentedArray(_registers=array, _layout=layout.to_mgpu(), _is_signed=signed)


def _int(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _bits(register: ir.Type) -> int:
    register = ir.VectorType(register)
    return register.shape[0] * utils.bitwidth(register.element_type)


def _elements(register: ir.Value) -> list[ir.Value]:
    (count,) = ir.VectorType(register.type).shape
    return [vector.extract(register, [], ir.DenseI64ArrayAttr.get([k])) for k in range(count)]


def _words(register: ir.Value, bits: int) -> list[ir.Value]:
    count = _bits(register.type) // bits
    return _elements(vector.bitcast(ir.VectorType.get((count,), _int(bits)), register))


def _to_register(elements: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(elements),), elements[0].type), elements)
