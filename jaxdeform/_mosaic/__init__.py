"""What Pallas Mosaic GPU lacks for gathering kernels: all of our inline PTX and MLIR.

A kernel is written for one warpgroup of 128 threads. A `(128,)` array holds a number a thread, and
a `(128, width)` array a short vector a thread. Both live in registers.

Where a function wraps an instruction, the first line of its docstring is its meaning in
`jax.numpy`. The tests swap those meanings in, and so run the kernels' bodies on a CPU. For that,
call such a function through its module: `memory.load(...)`.

Mosaic forgets that `jnp.where(vector, scalar, ...)` is signed, and would then compare it wrongly.
So among ints the first choice must be a vector. The tests check that when they lower.
"""
