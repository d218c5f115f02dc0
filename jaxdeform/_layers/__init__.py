"""The layers' fields, parameters and arithmetic, which `linen` and `nnx` both inherit."""
