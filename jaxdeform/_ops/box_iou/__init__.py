"""The overlap of each box in one set with each in another."""
