"""Evaluates a kernel's jaxpr in NumPy, for all the warpgroups of a grid at once.

Every value has one more axis than its type says, the last, which runs over the warpgroups or has
size one. A loop goes on while any of them is `active`.
"""

import numpy as np
from jax.extend.core import Literal, Primitive

# Calls `function(memory, active, *values)`, for an instruction that touches memory.
access_p = Primitive("access")
access_p.multiple_results = True
access_p.def_abstract_eval(lambda *_, function, types: types)


def evaluate(jaxpr, arguments, memory, active):
    jaxpr, constants = jaxpr.jaxpr, [np.asarray(constant)[..., None] for constant in jaxpr.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom):
        return np.array([atom.val], atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs, name = list(map(read, equation.invars)), equation.primitive.name
        if name in _CONTROL:
            results = _CONTROL[name](inputs, memory, active, **equation.params)
        elif name in _ELEMENTWISE:
            results = [_ELEMENTWISE[name](*inputs)]
        else:
            results = [_OTHERS[name](*inputs, **equation.params)]
        for variable, result in zip(equation.outvars, results, strict=True):
            assert result.dtype == variable.aval.dtype, equation
            values[variable] = np.broadcast_to(result, (*variable.aval.shape, result.shape[-1]))
    return list(map(read, jaxpr.outvars))


def _while(inputs, memory, active, *, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
    constants, state = inputs[: cond_nconsts + body_nconsts], inputs[cond_nconsts + body_nconsts :]
    while True:
        active = active & evaluate(cond_jaxpr, constants[:cond_nconsts] + state, memory, active)[0]
        if not active.any():
            return state
        following = evaluate(body_jaxpr, constants[cond_nconsts:] + state, memory, active)
        state = [np.where(active, new, old) for new, old in zip(following, state, strict=True)]


def _scan(inputs, memory, active, *, jaxpr, length, **_):
    """As `fori_loop` makes it, with nothing scanned over."""
    constants = inputs[: len(inputs) - len(jaxpr.out_avals)]
    for _ in range(length):
        inputs = constants + evaluate(jaxpr, inputs, memory, active)
    return inputs[len(constants) :]


def _cond(inputs, memory, active, *, branches, **_):
    """As `pl.when` makes it, with no results."""
    for k, branch in enumerate(branches):
        if (taken := active & (inputs[0] == k)).any():
            evaluate(branch, inputs[1:], memory, taken)
    return []


def _divide(a, b):
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    return np.expand_dims(x, [a for a in range(len(shape)) if a not in broadcast_dimensions])


def _concatenate(*arrays, dimension):
    warpgroups = max(array.shape[-1] for array in arrays)
    arrays = [np.broadcast_to(array, (*array.shape[:-1], warpgroups)) for array in arrays]
    return np.concatenate(arrays, dimension)


_CONTROL = {
    "access": lambda inputs, memory, active, function, types: function(memory, active, *inputs),
    "cond": _cond,
    "jit": lambda inputs, memory, active, jaxpr, **_: evaluate(jaxpr, inputs, memory, active),
    "optimization_barrier": lambda inputs, memory, active: inputs,
    "scan": _scan,
    "while": _while,
}
_ELEMENTWISE = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"neg": np.negative, "abs": np.abs, "sign": np.sign, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
    "shift_right_logical": lambda x, n: (x.astype(np.uint32) >> n.astype(np.uint32)).astype(
        x.dtype
    ),
    "exp2": np.exp2,
    "population_count": lambda x: np.bitwise_count(x.view(np.uint32)).astype(x.dtype),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, a, b: np.where(which, b, a),
}
_OTHERS = {
    "bitcast_convert_type": lambda x, new_dtype: np.array(x).view(new_dtype),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
    "gather": lambda x, indices, **_: np.take_along_axis(x, indices[:, 0], 0),  # of `shuffle`
    "iota": lambda dtype, shape, **_: np.arange(*shape, dtype=dtype)[:, None],
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes)),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices))
    ],
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
}
