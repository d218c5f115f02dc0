"""The one way from a public function into the runtime."""

import functools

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
    arrays = arrays if op.differentiable else sharding.vary_together(lax.stop_gradient(arrays))
    if implementation == "xla" or isinstance(implementation, AsIfLarge):
        form = None if implementation == "xla" else implementation
        reference = functools.partial(op.on_xla, batch_axes, form=form)
        if op.gathers:
            return sharding.left_to_xla(reference, arrays, batch_axes)
        return reference(*arrays)
    kernels = Kernels() if implementation == "pallas" else implementation
    return Launch(op, kernels, batch_axes)(*sharding.vary_together(arrays))
