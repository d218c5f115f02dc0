"""What a thread does with its own numbers and vectors."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from jaxdeform._mosaic import ptx

_thread_index: contextvars.ContextVar[Array] = contextvars.ContextVar("thread_index")


def read_thread_index() -> Array:
    """jnp.arange(128)"""

    def index() -> ir.Value:
        thread = mgpu.thread_idx()
        return ptx.to_register([arith.remui(thread, mgpu.c(ptx.WARPGROUP, ptx.integer(32)))])

    return ptx.per_thread(index, (), jnp.int32)


@contextlib.contextmanager
def in_a_kernel() -> Iterator[None]:
    """Reads the thread's index once, since a kernel's body asks for it hundreds of times."""
    token = _thread_index.set(read_thread_index())
    try:
        yield
    finally:
        _thread_index.reset(token)


def thread_index() -> Array:
    """This thread's place in its warpgroup."""
    return _thread_index.get()


def always() -> Array:
    """jnp.full(128, True), for a `where` that compiles to nothing."""
    return thread_index() >= 0


def zeros(width: int | None = None, dtype: DTypeLike = jnp.float32) -> Array:
    """jnp.zeros((128, width), dtype), or a number a thread if there is no width."""
    shape = ptx.thread_shape(width)
    return plgpu.layout_cast(jnp.zeros(shape, dtype), ptx.thread_layout(shape))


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

    return ptx.per_thread(convert, (values,), jnp.float32, values.shape[1])


def pack(numbers: Sequence[Array]) -> Array:
    """jnp.column_stack(numbers), of numbers or of vectors."""

    def join(*registers: ir.Value) -> ir.Value:
        return ptx.to_register([each for register in registers for each in ptx.elements(register)])

    width = sum(array.size for array in numbers) // ptx.WARPGROUP
    return ptx.per_thread(join, numbers, numbers[0].dtype, width)


def unpack(values: Array) -> list[Array]:
    """list(values.T)"""

    def split(register: ir.Value) -> list[ir.Value]:
        return [ptx.to_register([element]) for element in ptx.elements(register)]

    return ptx.per_thread(split, (values,), [values.dtype] * values.shape[1])


def where(condition: Array, a: Array, b: Array) -> Array:
    """jnp.where(condition[:, None], a, b), a 32-bit word at a time."""

    def by_words(condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        pairs = zip(ptx.words(a, 32), ptx.words(b, 32), strict=True)
        words = [arith.select(ptx.elements(condition)[0], *pair) for pair in pairs]
        return vector.bitcast(a.type, ptx.to_register(words))

    return ptx.per_thread(by_words, (condition, a, b), a.dtype, a.shape[1])


def popcount(words: Array) -> Array:
    """lax.population_count(words)"""

    def count(word: ir.Value) -> ir.Value:
        bits = ptx.asm("popc.b32 $0, $1;", results=[ptx.integer(32)], operands=ptx.elements(word))
        return ptx.to_register(bits)

    return ptx.per_thread(count, (words,), jnp.int32)


def exp2(values: Array) -> Array:
    """lax.exp2(values), to two units in the last place. Subnormals become zero."""
    return _approximate("ex2", values)


def reciprocal(values: Array) -> Array:
    """1 / values, to one unit in the last place. Subnormals become zero."""
    return _approximate("rcp", values)


def _approximate(instruction: str, values: Array) -> Array:
    def each(register: ir.Value) -> ir.Value:
        code, numbers = f"{instruction}.approx.ftz.f32 $0, $1;", []
        for number in ptx.elements(register):
            numbers += ptx.asm(code, results=[ir.F32Type.get()], operands=[number])
        return ptx.to_register(numbers)

    return ptx.per_thread(each, (values,), jnp.float32, values.shape[1])


def scale(values: Array, factor: Array) -> Array:
    """Each thread's vector times its number, in float32."""
    return widen(values) * pack([factor] * values.shape[1])


def add_scaled(total: Array, values: Array, factor: Array) -> Array:
    """(total + scale(values, factor)).astype(jnp.bfloat16), where all three are bfloat16.

    One instruction takes two numbers. It came with Ampere.
    """
    code = "{ .reg .b32 both; mov.b32 both, {$3, $3}; fma.rn.bf16x2 $0, $2, both, $1; }"

    def by_pairs(total: ir.Value, values: ir.Value, factor: ir.Value) -> ir.Value:
        (half,), words = ptx.words(factor, 16), []
        for pair in zip(ptx.words(total, 32), ptx.words(values, 32), strict=True):
            words += ptx.asm(code, results=[ptx.integer(32)], operands=[*pair, half])
        return vector.bitcast(total.type, ptx.to_register(words))

    return ptx.per_thread(by_pairs, (total, values, factor), total.dtype, total.shape[1])
