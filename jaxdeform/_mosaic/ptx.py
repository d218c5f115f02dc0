"""From Pallas arrays to one thread's MLIR values, and from those to inline PTX."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxdeform._mosaic import compat

WARP = 32
WARPGROUP = 128
VECTOR_BYTES = 16  # the most that one instruction loads or stores for a thread
SCALAR = plgpu.Layout.WG_SPLAT(())


class Input:
    """Marks an argument of `per_thread` as a ref."""

    type = compat.READ_ONLY

    def __init__(self, ref: Any) -> None:
        self.ref = ref


class Output(Input):
    type = plgpu.RefType()


def per_thread(
    function: Callable[..., Any], args: Sequence[Any], dtype: Any = None, width: int | None = None
) -> Any:
    """Calls `function` on one thread's MLIR values. `dtype` is its result's, or a list, or None."""
    shape = thread_shape(width)
    layout = thread_layout(shape)

    @plgpu.inline_mgpu(
        arg_types=[a.type if isinstance(a, Input) else thread_layout(a.shape) for a in args],
        return_type=jax.tree.map(lambda d: plgpu.ShapeDtypeStruct(shape, d, layout=layout), dtype),
    )
    def inline(_: Any, *values: Any) -> Any:
        result = function(*(v if isinstance(v, ir.Value) else v.registers.item() for v in values))
        return jax.tree.map(lambda d, r: fragmented([r], shape, d, layout), dtype, result)

    return inline(*(a.ref if isinstance(a, Input) else a for a in args))


class Access:
    """One instruction's piece of a thread's vector: as much as stays aligned, up to 16 bytes."""

    def __init__(self, address: ir.Value, size: int, piece: int, pitch: int) -> None:
        self.bits, self.words = min(8 * size, 32), max(size // 4, 1)
        self.suffix = f".v{self.words}.b32" if self.words > 1 else f".b{self.bits}"
        self.address = utils.getelementptr(address, [piece * pitch * size], integer(8))
        self._first = piece * self.words

    @classmethod
    def all(
        cls,
        ref: ir.Value,
        index: ir.Value,
        offset: int | ir.Value,
        register: ir.Type,
        pitch: int = 1,
    ) -> list["Access"]:
        """A vector's pieces are side by side, or each is `pitch` pieces after the one before."""
        size = _bits(register) // 8
        each, address = math.gcd(size, VECTOR_BYTES), utils.memref_ptr(ref)
        for term in (index, offset) if isinstance(offset, int) else (offset, index):
            if isinstance(term, int):
                count = mgpu.c(term, integer(64))
            else:
                count = arith.extsi(integer(64), elements(term)[0])
            distance = arith.muli(count, mgpu.c(size if pitch == 1 else each, integer(64)))
            address = utils.getelementptr(address, [distance], integer(8))
        return [cls(address, each, piece, pitch) for piece in range(size // each)]

    def placeholders(self, first: int) -> str:
        """The words, as the assembly names them if the first is operand `first`."""
        return placeholders(first, self.words) if self.words > 1 else f"${first}"

    def words_of(self, register: ir.Value) -> list[ir.Value]:
        return words(register, self.bits)[self._first : self._first + self.words]


def asm(
    code: str,
    *,
    results: Sequence[ir.Type] = (),
    operands: Sequence[ir.Value],
    side_effects: bool = False,
    tied: bool = False,
) -> list[ir.Value]:
    """If they are `tied`, the results start as the first operands, and in the same registers."""
    letter = {"i1": "b", "i16": "h", "i32": "r", "f32": "f", "!llvm.ptr": "l"}
    constraints = [("=" if tied else "=&") + letter[str(t)] for t in results]
    constraints += [
        str(k) if tied and k < len(results) else letter[str(v.type)] for k, v in enumerate(operands)
    ]
    result_type: Any
    if len(results) == 1:
        result_type = results[0]
    else:
        result_type = llvm.StructType.get_literal(results) if results else None
    got = llvm.inline_asm(
        result_type, operands, code, ",".join(constraints), has_side_effects=side_effects
    )
    if len(results) == 1:
        return [got]
    return [llvm.extractvalue(t, got, [k]) for k, t in enumerate(results)]


def run(code: str, *operands: ir.Value) -> None:
    """`asm`, for its side effects alone."""
    asm(code, operands=operands, side_effects=True)


def shared_address(pointer: ir.Value) -> ir.Value:
    return llvm.ptrtoint(integer(32), pointer)


def shared_base(ref: ir.Value) -> ir.Value:
    return shared_address(utils.memref_ptr(ref))


def placeholders(first: int, count: int) -> str:
    """A vector of operands, as the assembly names it."""
    return "{" + ", ".join(f"${first + k}" for k in range(count)) + "}"


def thread_shape(width: int | None) -> tuple[int, ...]:
    return (WARPGROUP,) if width is None else (WARPGROUP, width)


def thread_layout(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=math.prod(shape[1:])) if shape else SCALAR


def fragmented(
    registers: Sequence[ir.Value], shape: tuple[int, ...], dtype: DTypeLike, layout: Any
) -> mgpu.FragmentedArray:
    array = np.empty(layout.to_mgpu().registers_shape(shape), dtype=object)
    for k, register in enumerate(registers):
        array.flat[k] = register
    signed = utils.is_signed(dtype)
    return mgpu.FragmentedArray(_registers=array, _layout=layout.to_mgpu(), _is_signed=signed)


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _bits(register: ir.Type) -> int:
    register = ir.VectorType(register)
    return register.shape[0] * utils.bitwidth(register.element_type)


def elements(register: ir.Value) -> list[ir.Value]:
    (count,) = ir.VectorType(register.type).shape
    return [vector.extract(register, [], ir.DenseI64ArrayAttr.get([k])) for k in range(count)]


def words(register: ir.Value, bits: int) -> list[ir.Value]:
    count = _bits(register.type) // bits
    return elements(vector.bitcast(ir.VectorType.get((count,), integer(bits)), register))


def to_register(values: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values)
