"""Windows, index arithmetic and argument checks."""
