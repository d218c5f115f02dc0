"""The one way from a public function into the runtime."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax

from jaxdeform._runtime import autodiff, batching, lowering, sharding
from jaxdeform._runtime.launch import Launch
from jaxdeform._runtime.op import AsIfLarge, Implementation, Kernels, Op

autodiff.register()
batching.register()
lowering.register()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def call(
    op: Op,
    implementation: Implementation | Kernels | AsIfLarge,
    batch_axes: int,
    *operands: Array | None,
) -> list[Array]:
    """Applies an op. Optional operands come last, and may be None."""
    arrays = [operand for operand in operands if operand is not None]
    arrays = arrays if op.differentiable else lax.stop_gradient(arrays)
    if implementation == "xla" or isinstance(implementation, AsIfLarge):
        form = None if implementation == "xla" else implementation
        reference = functools.partial(op.on_xla, batch_axes, form=form)
        if op.gathers:
            return sharding.left_to_xla(reference, arrays, batch_axes)
        return reference(*arrays)
    kernels = Kernels() if implementation == "pallas" else implementation
    return Launch(op, kernels, batch_axes)(*sharding.vary_together(arrays))


def call_on_xla(
    function: Callable[..., Sequence[Array]], batch_axes: int, *operands: Array | None
) -> list[Array]:
    """For an op with neither kernels nor a gradient: a function of one example, over a batch."""
    for _ in range(batch_axes):
        function = jax.vmap(function)
    arrays = [lax.stop_gradient(operand) for operand in operands if operand is not None]
    return sharding.left_to_xla(function, sharding.vary_together(arrays), batch_axes)
