"""The columns of a deformable convolution, on their own."""
