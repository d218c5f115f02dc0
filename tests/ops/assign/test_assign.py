import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export
from scipy.optimize import linear_sum_assignment

import jaxdeform as jd
from tests.support.harness import normal

COSTS = {
    "normal": lambda cost: cost,
    "ties": lambda cost: cost.round(),
    "equal": np.ones_like,
    "far from zero": lambda cost: cost + np.float32(1e5),
    "huge": lambda cost: np.tanh(cost) * np.float32(3e38),
    "tiny": lambda cost: cost * np.float32(1e-30),
    "some dear": lambda cost: np.where(cost > 0.5, np.float32(1e9), cost),
    "some forbidden": lambda cost: np.where(cost > 0.3, np.float32(np.inf), cost),
    "products": lambda cost: abs(cost[..., :1] * cost[..., :1, :]),  # on which paths are long
}


def assert_optimal(cost, mask, rows, matched):
    cost, rows, matched = cost.astype(np.float64), np.asarray(rows), np.asarray(matched)
    assert not rows[~matched].any() and not matched[~mask].any()
    try:
        want = cost[:, mask][linear_sum_assignment(cost[:, mask])]
    except ValueError:  # there is no full matching
        want = np.zeros(0)
    assert len(set(rows[matched])) == matched.sum() == len(want)
    assert abs(cost[rows[matched], matched].sum() - want.sum()) <= 2e-7 * abs(want).sum()


@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize("shape", [(40, 12), (25, 25), (6, 14)], ids=str)
def test_against_scipy(kind, shape):
    cost = COSTS[kind](normal(0, (12, *shape)))
    mask = np.random.default_rng(1).random((12, shape[1])) < np.linspace(0, 1, 12)[:, None]
    padded = np.where(mask[:, None], cost, np.float32(np.nan))
    for problem in zip(cost, mask, *jd.assign(padded, mask=mask), strict=True):
        assert_optimal(*problem)


@settings(max_examples=8)
@given(rows=st.integers(0, 5), columns=st.integers(0, 5))
def test_small_and_empty_problems(rows, columns):
    costs = COSTS["some forbidden"](normal(rows, (30, rows, columns)))
    for cost, *result in zip(costs, *jd.assign(costs), strict=True):
        assert_optimal(cost, np.ones(columns, bool), *result)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5)], ids=str)
def test_a_bad_cost_spoils_its_own_problem_alone(bad, shape):
    cost = normal(0, (2, *shape))
    cost[0, 2, 1] = bad
    assert jd.assign(cost)[1].sum(1).tolist() == [0, 3]


def test_integer_and_16_bit_costs():
    cost = np.array([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
    for dtype in "int64", "uint8", "float16":
        assert jd.assign(cost.astype(dtype))[0].tolist() == [1, 0, 2]


def test_float64_decides_what_float32_cannot():
    with jax.enable_x64(True):
        rows, _ = jd.assign(1 + 1e-12 * np.eye(2))
    assert (rows.dtype, rows.tolist()) == (np.int32, [1, 0])


def test_it_exports_for_any_size():
    program = export.export(jax.jit(jd.assign))(
        jax.ShapeDtypeStruct(export.symbolic_shape("r, c"), "f4")
    )
    for cost in normal(0, (7, 4)), normal(1, (4, 7)):
        assert_optimal(cost, np.ones(cost.shape[1], bool), *program.call(cost))


@pytest.mark.parametrize(
    ("cost", "mask", "error", "message"),
    [
        (np.ones(3), None, ValueError, "rows, columns"),
        (np.ones((3, 2), bool), None, TypeError, "cost must be an array of real numbers"),
        (np.ones((3, 2)), np.ones(2), TypeError, "mask must be booleans"),
        (np.ones((3, 2)), np.ones(3, bool), ValueError, "Are the targets the rows"),
    ],
)
def test_bad_input_is_named(cost, mask, error, message):
    with pytest.raises(error, match=message):
        jd.assign(cost, mask=mask)
