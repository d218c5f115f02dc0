"""`assign`: its documentation, and the checks of its arguments."""

from jax import Array
from jax.typing import ArrayLike

from jaxdeform._ops.assign.op import Assign
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._shapes import checks


def assign(
    cost: ArrayLike, *, mask: ArrayLike | None = None, implementation: Implementation = None
) -> tuple[Array, Array]:
    """Gives each column a row of its own, at the least total cost: Hungarian matching.

    With more real columns than rows, each row gets a column. A problem with no such matching, or
    with a NaN or `-inf` in a real column, matches nothing. There is no gradient.

    Args:
      cost: `(..., rows, columns)`, such as queries by targets. `inf` forbids a pair.
      mask: booleans `(..., columns)`, true for the real columns. The others may hold anything.
      implementation: as in `deform_conv`. The kernel takes up to 2,048 rows and columns.

    Returns:
      `rows` and `matched`, both `(..., columns)`. They are each column's row, and whether it has
      one. The row of a column that has none is 0.

    Example:
      >>> cost = jnp.array([[1.0, 2.0, 0.0], [2.0, 9.0, 0.0], [7.0, 8.0, 0.0]])
      >>> rows, matched = jd.assign(cost, mask=jnp.array([True, True, False]))
      >>> rows.tolist(), matched.tolist()
      ([1, 0, 0], [True, True, False])
    """
    cost = checks.real("cost", cost)
    if cost.ndim < 2:
        raise ValueError(f"cost must be (..., rows, columns), but its shape is {cost.shape}.")
    if mask is not None:
        mask, shape = checks.empty_as(mask, bool), (*cost.shape[:-2], cost.shape[-1])
        if mask.dtype != bool:
            raise TypeError(f"mask must be booleans, true for real columns, not {mask.dtype}.")
        if mask.shape != shape:
            hint = " Are the targets the rows? Swap cost's last axes." * (
                mask.shape == cost.shape[:-1]
            )
            raise ValueError(
                f"mask must have shape {shape}, an entry for each column of cost {cost.shape}, but "
                f"its shape is {mask.shape}.{hint}"
            )
    check_implementation(implementation)
    rows, matched = call(Assign(), implementation, cost.ndim - 2, cost, mask)
    return rows, matched
