"""Deformable convolution on Hopper, with the gather and the matrix products in one kernel."""
