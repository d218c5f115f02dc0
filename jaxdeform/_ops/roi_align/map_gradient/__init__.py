"""The gradient to the maps, with no atomics and no sort: each tile of pixels finds its own bins.

tiles.py    the maps in tiles, and the test of which boxes reach one
plan.py     shares out the tiles that many boxes reach
kernels.py  the sums
"""
