"""Deformable convolution on Hopper, with the gather and the matrix products in one kernel.

Registers limit these kernels to 8 to 16 warps a multiprocessor, so their time moves by 10% or more
with the order of their statements: measure after any change.
"""
