"""L1 and L2 normalisation."""
