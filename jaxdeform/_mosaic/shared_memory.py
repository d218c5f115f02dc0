"""Accumulators in shared memory. Unlike registers, a thread can index them as it runs."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from jaxdeform._mosaic import ptx, registers
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARPGROUP


def with_accumulators(count: int, width: int, body: Callable[[Ref], None]) -> list[Array]:
    """body(ref := jax.new_ref(jnp.zeros((count, 128, width)))); list(ref[...])

    A block must be one warpgroup.
    """

    def scoped(ref: Ref) -> list[Array]:
        for i in range(count):
            ref[i] = registers.zeros(width)
        body(ref)
        layout = ptx.thread_layout((WARPGROUP, width))
        return [plgpu.layout_cast(ref[i], layout) for i in range(count)]

    memory = plgpu.SMEM((count, WARPGROUP, width), jnp.float32)
    return pl.run_scoped(scoped, memory, collective_axes="warpgroup")


def accumulate(ref: Ref, index: Array, values: Array, factor: Array, where: Array) -> None:
    """ref[index, thread_index()] += values * factor[:, None], in the threads `where`."""
    width = values.shape[1]
    sums, suffix = f"{{{', '.join(f's{k}' for k in range(width))}}}", f".v{width}" * (width > 1)
    code = (
        f"{{ .reg .f32 s<{width}>; .reg .b32 at; mad.lo.s32 at, $2, {4 * WARPGROUP * width}, $0; "
        + "".join(f"mov.f32 s{k}, 0.0; " for k in range(width))
        + f"@$1 ld.shared{suffix}.f32 {sums}, [at]; "
        + "".join(f"fma.rn.f32 s{k}, ${k + 4}, $3, s{k}; " for k in range(width))
        + f"@$1 st.shared{suffix}.f32 [at], {sums}; }}"
    )

    def emit(ref: ir.Value, thread: ir.Value, *numbers: ir.Value) -> None:
        (access,) = ptx.Access.all(ref, thread, 0, numbers[-1].type)
        operands = [ptx.shared_address(access.address)]
        operands += [element for number in numbers for element in ptx.elements(number)]
        ptx.asm(code, operands=operands, side_effects=True)

    ptx.per_thread(emit, (ptx.Output(ref), registers.thread_index(), where, index, factor, values))
