"""What the ops that sample share: positions, corners, border rules, and the kernels over them."""
