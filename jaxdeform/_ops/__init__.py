"""A folder for each op. None imports another.

api.py        the public function: its docstring, and the checks of its arguments
reference.py  the XLA definition, unless `_sampling` has all of it
config.py     `select`: which kernels a call gets, with what tile sizes, and why
op.py         the forward and backward passes, as the `Config` says
"""
