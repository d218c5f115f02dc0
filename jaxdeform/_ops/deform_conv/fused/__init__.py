"""Deformable convolution with the gather and the matrix products in one kernel.

Each pass has one body. Its `Products` and its `Pipeline` are all that differ from card to card.
Registers limit these kernels to 8 to 16 warps a multiprocessor, so their time moves by 10% or more
with the order of their statements: measure after any change.
"""
