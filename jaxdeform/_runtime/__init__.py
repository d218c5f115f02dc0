"""Carries an op through JAX: derivatives, `vmap`, sharding, and the choice of kernels or XLA."""
