"""A file per op: its argument checks, its XLA definition and the kernels that it launches."""
