"""Programs and checkpoints that were written for earlier releases keep working.

`release/record.py` made the stored files by running the code of those releases. They are never made
again from later code.
"""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from tests.layers.release import record
from tests.support.harness import assert_close

REMOVED = {"reproducible"}  # keywords whose upgrade step is in the changelog
RELEASED = {
    name: [parameter for parameter in parameters if parameter.split(", ")[0] not in REMOVED]
    for name, parameters in json.loads(record.SIGNATURES.read_text()).items()
}


@pytest.fixture(scope="module")
def stored():
    with np.load(record.ARRAYS) as arrays:
        return unflatten_dict(dict(arrays), sep=":")


@pytest.fixture(scope="module")
def signatures():
    return record.signatures()


@pytest.mark.parametrize("name", RELEASED)
def test_a_signature_only_gains_optional_arguments_at_its_end(name, signatures):
    # Kind by kind, since a dataclass's keyword-only fields follow even its newest positional one.
    kinds = {parameter.split(", ")[1] for parameter in RELEASED[name] + signatures[name]}
    for kind in kinds:
        then, now = (
            [parameter for parameter in parameters if parameter.split(", ")[1] == kind]
            for parameters in (RELEASED[name], signatures[name])
        )
        assert now[: len(then)] == then
        assert all(parameter.count(", ") > 1 for parameter in now[len(then) :]), "needs a default"


@pytest.mark.parametrize("case", record.LAYERS)
def test_stored_parameters_fit_and_give_the_stored_output(case, stored):
    params, inputs = stored[case].get("params", {}), stored[case]["inputs"]

    def trees():
        return record.linen_start(case, inputs), record.nnx_start(case)

    def outputs(*arrays):
        return {
            "linen": record.linen_output(case, *arrays),
            "nnx": record.nnx_output(case, *arrays),
        }

    for tree in jax.eval_shape(trees):
        assert described(tree) == described(params)
    assert_close(jax.jit(outputs)(params, inputs), stored[case]["output"], 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("case", record.LAYERS)
def test_a_seed_gives_the_stored_initial_values(case, stored):
    def starts():
        inputs = stored[case]["inputs"]
        return {"linen": record.linen_start(case, inputs), "nnx": record.nnx_start(case)}

    assert_close(jax.jit(starts)(), stored[case].get("start", {"linen": {}, "nnx": {}}), 1e-6)


def described(params):
    return {name: (array.shape, array.dtype) for name, array in params.items()}
