"""Pallas kernels for Mosaic GPU, a file per job, all built on `lanes`."""
