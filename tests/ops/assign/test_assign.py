import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import export
from numpy.testing import assert_array_equal
from scipy.optimize import linear_sum_assignment

import jaxdeform as jd
from tests.support.harness import kernels_in, needs_gpu, normal, thorough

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
def test_against_scipy(kind, shape, implementation):
    cost = COSTS[kind](normal(0, (12, *shape)))
    mask = np.random.default_rng(1).random((12, shape[1])) < np.linspace(0, 1, 12)[:, None]
    padded = np.where(mask[:, None], cost, np.float32(np.nan))
    result = jax.device_get(jd.assign(padded, mask=mask, implementation=implementation))
    for problem in zip(cost, mask, *result, strict=True):
        assert_optimal(*problem)


@pytest.mark.parametrize("shape", [(300, 20), thorough((2048, 9)), thorough((130, 140))], ids=str)
def test_the_kernel_breaks_ties_as_xla_does(shape, kernels):
    cost = abs(normal(0, (2, *shape)) + 3 * normal(1, (2, shape[0], 1))).round(1)
    rows, matched = jd.assign(cost, implementation=kernels)
    assert_array_equal((rows, matched), jd.assign(cost, implementation="xla"))
    assert_optimal(cost[1], np.ones(shape[1], bool), rows[1], matched[1])


@needs_gpu
@pytest.mark.parametrize("shape", [(999, 300, 30), (28, 900, 100), (3, 700, 700)], ids=str)
def test_large(shape, kernels):
    cost = COSTS["products"](normal(0, shape)) + normal(1, shape) ** 2
    first, again = (jax.device_get(jd.assign(cost, implementation=kernels)) for _ in range(2))
    assert_array_equal(first, again)
    for cost_, *result in zip(cost, *first, strict=True):
        assert_optimal(cost_, np.ones(shape[2], bool), *result)


def test_a_longer_side_than_the_kernel_takes():
    cost = normal(0, (2049, 3))
    assert_optimal(cost, np.ones(3, bool), *jd.assign(cost))
    on_kernels = functools.partial(jd.assign, implementation="pallas")
    assert kernels_in(on_kernels, cost[1:]) == ["find_paths"]
    with pytest.raises(ValueError, match="take up to 2,048 rows and columns"):
        kernels_in(on_kernels, cost)


@given(rows=st.integers(0, 5), columns=st.integers(0, 5))
def test_small_and_empty_problems(rows, columns, implementation):
    costs = COSTS["some forbidden"](normal(rows, (30, rows, columns)))
    for cost, *result in zip(costs, *jd.assign(costs, implementation=implementation), strict=True):
        assert_optimal(cost, np.ones(columns, bool), *result)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5)], ids=str)
def test_a_bad_cost_spoils_its_own_problem_alone(bad, shape, implementation):
    cost = normal(0, (2, *shape))
    cost[0, 2, 1] = bad
    assert jd.assign(cost, implementation=implementation)[1].sum(1).tolist() == [0, 3]


def test_integer_and_16_bit_costs():
    cost = np.array([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
    for dtype in "int64", "uint8", "float16":
        assert jd.assign(cost.astype(dtype))[0].tolist() == [1, 0, 2]


def test_float64_decides_what_float32_cannot():
    with jax.enable_x64(True):
        rows, _ = jd.assign(1 + 1e-12 * np.eye(2))
    assert (rows.dtype, rows.tolist()) == (np.int32, [1, 0])


def test_64_bit_integers_decide_it_too():
    with jax.enable_x64(True):
        assert jd.assign(np.eye(2, dtype=np.int64) + 2**40)[0].tolist() == [1, 0]


def test_the_mask_of_no_columns_may_be_an_empty_list():
    assert jd.assign(np.ones((3, 0)), mask=[])[1].shape == (0,)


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
