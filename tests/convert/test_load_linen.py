"""`convert.load_linen` on worked values: names, collections and transforms. It needs no torch."""

import functools
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxdeform as jd
from jaxdeform.convert import load_linen
from tests.convert.test_convert import CHECKPOINTS, FIELDS
from tests.convert.test_load import entries, random_checkpoint
from tests.support.harness import assert_close, normal
from tests.tooling.test_docs import ROOT

X = np.float32([1, 0])


def init_of(model, *arguments):
    return lambda: model.init(jax.random.key(0), *(arguments or [X]))


def compact(function):
    """A module whose call is `function(module, x)`."""
    return type("Compact", (nn.Module,), {"__call__": nn.compact(lambda m, x: function(m, x))})()


def loaded(model, state_dict, **options):
    return load_linen(init_of(model), state_dict, **options)[0]


def kernels(variables):
    """The first number of each kernel, by its module's path."""
    paths = jax.tree.leaves_with_path(nn.unbox(variables["params"]))
    return {"/".join(k.key for k in p[:-1]): a[0, 0].item() for p, a in paths if a.ndim == 2}


def test_containers_have_torchs_names():
    class Model(nn.Module):
        def setup(self):
            self.blocks = [[nn.Dense(1)], [nn.Dense(1)]]
            self.heads = {"box": nn.Dense(1)}
            self.stack = nn.Sequential([nn.relu, nn.Dense(1)])
            self.fc_1 = nn.Dense(1)

        def __call__(self, x):
            layers = *self.blocks[0], *self.blocks[1], self.heads["box"], self.stack, self.fc_1
            return [layer(x) for layer in layers]

    variables = loaded(Model(), entries("blocks.0.0", "blocks.1.0", "heads.box", "stack.1", "fc_1"))
    want = {"blocks_0_0": 2, "blocks_1_0": 3, "heads_box": 4, "stack/layers_1": 5, "fc_1": 6}
    assert kernels(variables) == want
    with pytest.raises(ValueError, match=r"Missing \(8\):\n  'blocks\.0\.0\.bias'"):
        loaded(Model(), entries("fc_1"))


def test_a_compact_method_may_number_its_modules_either_way():
    model = compact(lambda _, x: [nn.Dense(1, name=n)(x) for n in ("up_0_1", "down.0", None)])
    variables = loaded(model, entries("up.0.1", "down.0", "fc"), rename={"fc": "Dense_0"})
    assert kernels(variables) == {"up_0_1": 2, "down.0": 3, "Dense_0": 4}


def test_a_list_may_have_a_number_in_its_own_name():
    model = compact(lambda _, x: nn.Dense(1, name="layer_1_0")(x))
    assert kernels(loaded(model, entries("layer_1.0"))) == {"layer_1_0": 2}


def test_every_collection_of_weights_is_filled_in_its_own_dtype():
    def call(module, x):
        module.param("kernel", nn.initializers.zeros, (1, 2), jnp.bfloat16)
        module.variable("constants", "index", jnp.zeros, 1, int)
        return nn.BatchNorm(True, name="norm")(x)

    names = ["weight", "bias", "running_mean", "running_var"]
    state_dict = {f"norm.{name}": np.full(2, n + 1.0) for n, name in enumerate(names)}
    state_dict |= {"kernel": [[5.0, 6.0]], "index": [2**24 + 1], "norm.num_batches_tracked": 3}
    variables, mismatches = load_linen(init_of(compact(call)), state_dict)
    assert not any(mismatches) and variables["params"]["kernel"].dtype == jnp.bfloat16
    assert jax.tree.map(lambda array: array.tolist(), variables) == {
        "params": {"kernel": [[5, 6]], "norm": {"scale": [1, 1], "bias": [2, 2]}},
        "batch_stats": {"norm": {"mean": [3, 3], "var": [4, 4]}},
        "constants": {"index": [2**24 + 1]},
    }


def test_what_is_not_loaded_comes_from_init():
    def call(module, x):
        module.variable("cache", "index", lambda: jnp.array(7))
        module.sow("losses", "size", x.sum())
        return nn.Dense(3, name="head")(nn.Dense(1, name="body")(x))

    init, state_dict = init_of(compact(call)), entries("body") | {"head.bias": np.ones(5)}
    with pytest.warns(UserWarning, match=r"'head\.bias' has shape \(5,\)") as warnings:
        variables, found = load_linen(init, state_dict, strict=False)
    assert found == (["head.weight"], [], {"head.bias": ((5,), (3,))})
    assert warnings[0].filename == __file__
    want = init()
    want["params"]["body"] = {"kernel": np.float32([[2], [10]]), "bias": np.float32([-2])}
    assert jax.tree.structure(variables) == jax.tree.structure(want)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), variables, want)
    with pytest.raises(ValueError, match="nothing was loaded"):
        load_linen(init, entries("net.body"), strict=False)


def test_init_is_only_traced_when_everything_is_loaded():
    def call(_, x):
        jax.debug.callback(lambda: calls.append(x))
        return nn.Dense(1, name="a")(x)

    calls = []
    assert kernels(loaded(compact(call), entries("a"))) == {"a": 2} and not calls


@pytest.mark.parametrize("source", [name for name in CHECKPOINTS if name != "transformers"])
def test_the_keys_tell_the_source(source):
    state_dict = random_checkpoint(source, "")
    layer, want = jd.convert.from_torch(state_dict, source, **FIELDS.get(source, {}))
    got, _ = load_linen(init_of(layer, np.ones((1, 3, 3, 16), np.float32)), state_dict)
    np.testing.assert_equal(jax.device_get(got), jax.device_get(want))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(2, name="fc")(x)), None


class SetUpBlock(nn.Module):
    def setup(self):
        self.fc = nn.Dense(2)

    def __call__(self, x, _=None):
        return jnp.tanh(self.fc(x)), None


def blocks(count):
    """A state dict for so many blocks in a list, and their output on `X`."""
    state_dict, y = {}, X
    for n in range(count):
        weight, bias = normal(n, (2, 2)), normal(9 + n, (2,))
        state_dict |= {f"blocks.{n}.fc.weight": weight, f"blocks.{n}.fc.bias": bias}
        y = np.tanh(weight @ y + bias)
    return state_dict, y


def looped(block, count):
    def call(_, x):
        return functools.reduce(lambda x, n: block(name=f"blocks_{n}")(x)[0], range(count), x)

    return compact(call)


@pytest.mark.parametrize("block", [Block, SetUpBlock])
@pytest.mark.parametrize("transform", [nn.remat, nn.jit])
def test_a_transformed_module_loads(transform, block):
    model, (state_dict, want) = looped(transform(block), 2), blocks(2)
    for _ in range(2):  # the second time, JAX has traced it before
        assert_close(model.apply(loaded(model, state_dict), X), want, 1e-5)


def test_a_layer_that_is_itself_transformed_keeps_its_layout():
    model = compact(lambda _, x: nn.remat(nn.Dense)(1, name="a")(x))
    assert loaded(model, entries("a"))["params"]["a"]["kernel"].tolist() == [[2], [10]]


@pytest.mark.parametrize("block", [Block, SetUpBlock])
def test_a_scan_is_refused_by_name_and_its_remedy_works(block):
    scan = nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    model, (state_dict, want) = compact(lambda _, x: scan(name="blocks")(x, None)[0]), blocks(2)
    with pytest.raises(ValueError, match=r"nn\.scan .* stacks 'params/blocks/fc/bias', 'params/"):
        loaded(model, state_dict)
    params = loaded(looped(block, 2), state_dict)["params"]
    stacked = jax.tree.map(
        lambda *arrays: jnp.stack(arrays), params["blocks_0"], params["blocks_1"]
    )
    assert_close(model.apply({"params": {"blocks": stacked}}, X), want, 1e-5)


def test_a_scan_that_shares_its_weights_loads():
    scan = nn.scan(Block, variable_broadcast="params", split_rngs={"params": False}, length=2)
    model, (state_dict, once) = compact(lambda _, x: scan(name="blocks_0")(x, None)[0]), blocks(1)
    weight, bias = state_dict.values()
    assert_close(model.apply(loaded(model, state_dict), X), np.tanh(weight @ once + bias), 1e-5)


def test_a_layer_that_shares_its_parents_scope_keeps_its_layout():
    def call(module, x):
        module.param("gain", nn.initializers.ones, (1, 2))
        dense = nn.Dense(1)
        nn.share_scope(module, dense)
        return dense(x)

    params = loaded(compact(call), entries("a") | {"gain": [[4.0, 5.0]]}, rename={"a": ""})[
        "params"
    ]
    assert (params["kernel"].tolist(), params["gain"].tolist()) == ([[2], [10]], [[4, 5]])


@pytest.mark.parametrize("partitioning", [nn.with_partitioning, nn.with_logical_partitioning])
def test_partitioning_metadata_is_kept(partitioning):
    model = nn.Sequential(
        [nn.Dense(1, kernel_init=partitioning(nn.initializers.ones, ("a", None)))]
    )
    variables = loaded(model, entries("0"))
    assert jax.tree.structure(variables) == jax.tree.structure(init_of(model)())
    assert variables["params"]["layers_0"]["kernel"].names == ("a", None)
    assert model.apply(variables, np.ones(2)).tolist() == [10]


def test_partitioned_variables_can_be_applied_under_their_mesh():
    model = nn.Dense(1, kernel_init=nn.with_partitioning(nn.initializers.ones, ("model", None)))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))):
        variables = loaded(model, {"weight": [[2.0, 10.0]]}, strict=False)
        assert np.asarray(model.apply(variables, np.ones(2))).tolist() == [12]


def test_a_jitted_init_gives_its_shardings_even_if_it_has_run():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))
    rows, whole = (NamedSharding(mesh, PartitionSpec(*names)) for names in (["model"], []))
    shardings = {"params": {"layers_0": {"kernel": rows, "bias": whole}}}
    init = jax.jit(init_of(nn.Sequential([nn.Dense(1)])), out_shardings=shardings)
    init()
    variables, _ = load_linen(init, {"0.weight": [[2.0, 10.0]]}, strict=False)
    assert jax.tree.map(lambda array: array.sharding, variables) == shardings
    assert np.asarray(variables["params"]["layers_0"]["kernel"]).tolist() == [[2], [10]]


MODEL = nn.Sequential([nn.Dense(1)])


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (MODEL, "init must be a function without arguments"),
        ({"params": {}}, "init must be a function without arguments"),
        (lambda: MODEL.init_with_output(jax.random.key(0), X), "init must return the variables"),
        (lambda: init_of(MODEL)()["params"], "No module made 'layers_0/bias', 'layers_0/kernel'"),
        (lambda: {"params": {"kernel": jnp.ones((2, 1))}}, "No module made 'params/kernel'"),
    ],
)
def test_a_wrong_init_is_refused(init, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_linen(init, entries("0"))


WITHOUT_NNX = """
import sys, flax.linen as nn, jax, numpy as np, jaxdeform as jd
init = lambda: nn.Dense(1).init(jax.random.key(0), np.ones(1))
jd.convert.load_linen(init, {"weight": [[1.0]], "bias": [1.0]})
print(*sys.modules)
"""


@pytest.mark.thorough
def test_nnx_is_not_imported():
    modules = subprocess.check_output([sys.executable, "-c", WITHOUT_NNX], cwd=ROOT, text=True)
    assert "flax.linen" in modules.split() and "flax.nnx" not in modules.split()
