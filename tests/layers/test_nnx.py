"""The NNX layers: each has the parameters and the results of its linen twin."""

import copy
import dataclasses
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdeform as jd
from tests.layers.test_linen import KEY, randomised
from tests.layers.test_linen_sampling import LEVELS, linear
from tests.support.harness import assert_close, bf16, cases, lowered_for_cpu, normal

X = normal(0, (2, 5, 4, 6))
QUERY, BOXES = normal(1, (2, 3, 6)), abs(normal(2, (2, 3, 1, 4), scale=0.5))


@dataclasses.dataclass
class Twins:
    name: str
    fields: dict
    sizes: dict  # what NNX takes in place of linen's `features` and the call's shapes
    arrays: tuple
    parameters: dict  # saved checkpoints depend on these names and shapes
    options: dict = dataclasses.field(default_factory=dict)

    def linen(self):
        features = [self.sizes["out_features"]] if "out_features" in self.sizes else []
        return getattr(jd.linen, self.name)(*features, **self.fields)

    def nnx(self):
        rngs = {"rngs": nnx.Rngs(0)} if self.parameters else {}
        return getattr(jd.nnx, self.name)(**self.sizes, **self.fields, **rngs)


def conv(*shape):
    return {"kernel": shape, "bias": shape[-1:]}


SIX_TO_EIGHT = {"in_features": 6, "out_features": 8}
TWINS = {
    "DeformConv": Twins(
        "DeformConv",
        {"kernel_size": (3, 2), "strides": 2, "feature_group_count": 2, "offset_groups": 3},
        SIX_TO_EIGHT,
        (X,),
        {**conv(3, 2, 3, 8), "offset": conv(3, 2, 6, 54)},
    ),
    "DeformConv, guided": Twins(
        "DeformConv",
        {"kernel_size": [3], "padding": "causal", "modulated": False, "use_bias": False},
        {**SIX_TO_EIGHT, "guide_features": 2},
        (X, X[..., :2], X[..., :3]),
        {"kernel": (3, 6, 8), "offset": conv(3, 2, 3)},
    ),
    "DCNv3": Twins(
        "DCNv3",
        {"group": 2, "dw_kernel_size": (5, 5), "center_feature_scale": True},
        SIX_TO_EIGHT,
        (X,),
        {
            "input_proj": linear(6, 8),
            "dw_conv": conv(5, 5, 1, 6),
            "dw_norm": {"scale": (6,), "bias": (6,)},
            "offset": linear(6, 36),
            "mask": linear(6, 18),
            "center_feature_scale_proj": linear(6, 2),
            "output_proj": linear(8, 8),
        },
    ),
    "DCNv4": Twins(
        "DCNv4",
        {"group": 2, "dw_kernel_size": (3, 3), "center_feature_scale": True, "output_bias": False},
        SIX_TO_EIGHT,
        (X,),
        {
            "value_proj": linear(6, 8),
            "offset_mask_dw": conv(3, 3, 1, 6),
            "offset_mask": linear(6, 54),
            "center_feature_scale_proj": linear(8, 2),
            "output_proj": {"kernel": (8, 8)},
        },
    ),
    "DCNv4, bare": Twins(
        "DCNv4",
        {"group": 3, "remove_center": True, "without_pointwise": True},
        {"in_features": 6, "out_features": 6},
        (X,),
        {"offset_mask": linear(6, 72)},
    ),
    "DeformAttention": Twins(
        "DeformAttention",
        {"num_heads": 2, "num_levels": 2, "num_points": (3, 1)},
        {**SIX_TO_EIGHT, "value_features": 7},
        (QUERY, BOXES, normal(3, (2, 30, 7))),
        {
            "value_proj": linear(7, 8),
            "sampling_offsets": linear(6, 16),
            "attention_weights": linear(6, 8),
            "output_proj": linear(8, 8),
        },
        {"level_shapes": LEVELS, "mask": normal(4, (2, 30)) > -1},
    ),
    "DeformRoIPool": Twins(
        "DeformRoIPool",
        {"output_size": (2, 1), "spatial_scale": 0.5, "sampling_ratio": 1, "hidden_features": 5},
        {"in_features": 6},
        (X, 4 * BOXES[:, :, 0].cumsum(-1)),
        {
            "offset_fc": {"fc1": linear(12, 5), "fc2": linear(5, 5), "fc3": linear(5, 4)},
            "mask_fc": {"fc1": linear(12, 5), "fc2": linear(5, 2)},
        },
        {"levels": np.zeros((2, 3), int)},
    ),
    "DepthwiseConv": Twins(
        "DepthwiseConv",
        {"kernel_size": (3, 1), "channel_multiplier": 2},
        {"in_features": 6},
        (X,),
        conv(3, 1, 1, 12),
    ),
    "Normalize": Twins(
        "Normalize", {"use_scale": True, "ord": 1}, {"in_features": 6}, (X,), {"scale": (6,)}
    ),
    "Normalize, shared": Twins(
        "Normalize", {"use_scale": True, "channel_shared": True}, {}, (X,), {"scale": (1,)}
    ),
    "Normalize, bare": Twins("Normalize", {"return_norm": True}, {}, (X,), {}),
    "UpsampleNearest": Twins("UpsampleNearest", {"size": (7, 9)}, {}, (X,), {}),
    "BlockExpand": Twins("BlockExpand", {"block": (2, 2), "sequence": True}, {}, (X,), {}),
}


def parameters(layer):
    return nnx.to_pure_dict(nnx.state(layer))


def test_every_layer_has_a_twin_here():
    assert jd.nnx.__all__ == jd.linen.__all__ == sorted({case.name for case in TWINS.values()})


@cases(TWINS)
def test_twins_share_their_parameters_and_results(case):
    linen, layer = case.linen(), nnx.eval_shape(case.nnx)
    variables = jax.eval_shape(lambda: linen.init(KEY, *case.arrays, **case.options))
    assert jax.tree.map(jnp.shape, variables.get("params", {})) == case.parameters
    assert jax.tree.map(jnp.shape, parameters(layer)) == case.parameters

    variables = jax.tree.map(lambda a: normal(a.size, a.shape, scale=0.3), variables)
    twin = jd.convert.to_nnx(linen, variables)
    assert type(twin) is type(layer)
    assert all(getattr(twin, name) == size for name, size in case.sizes.items())

    @nnx.jit
    def both(twin, variables, arrays):
        return twin(*arrays, **case.options), linen.apply(variables, *arrays, **case.options)

    assert_close(*both(twin, variables, case.arrays), 1e-6)


@pytest.mark.parametrize(
    "name", ["DeformConv", "DCNv3", "DCNv4", "DeformAttention", "DeformRoIPool"]
)
def test_twins_start_alike(name):
    constant = {"kernel_init": nnx.initializers.constant(2), "bias_init": nnx.initializers.ones}
    case = dataclasses.replace(
        TWINS[name], fields=TWINS[name].fields | constant | {"param_dtype": bf16}
    )
    got = jax.jit(lambda: parameters(case.nnx()))()
    want = jax.jit(lambda: case.linen().init(KEY, *case.arrays, **case.options))()["params"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(got)} == {bf16}
    for random in ("dw_conv", "offset_mask_dw"):
        got.pop(random, None), want.pop(random, None)
    assert_close(got, want, 0)


def test_a_layer_trains_under_nnx_transformations():
    x = jnp.sin(jnp.arange(48) / 5)[:, None]
    fields = {"modulated": False, "kernel_init": nnx.initializers.ones}
    layer = jd.nnx.DeformConv(1, 1, (1,), **fields, rngs=nnx.Rngs(0))
    only_shift = nnx.All(nnx.PathContains("offset"), nnx.PathContains("bias"))
    optimizer = nnx.Optimizer(layer, optax.sgd(10), wrt=only_shift)
    before = jax.tree.structure(layer)

    def loss(layer):
        return jnp.mean((layer(x)[:-2] - x[2:]) ** 2)

    @nnx.jit
    def step(layer, optimizer):
        gradients = nnx.grad(loss, argnums=nnx.DiffState(0, only_shift))(layer)
        optimizer.update(layer, gradients)

    for _ in range(30):
        step(layer, optimizer)
    assert layer.offset.bias[0] == pytest.approx(2, abs=0.01)
    assert jax.tree.structure(layer) == before  # calls leave nothing behind

    restored = pickle.loads(pickle.dumps((layer, nnx.state(optimizer))))[0]
    for trained in (layer, restored):
        step(trained, optimizer)
    jax.tree.map(np.testing.assert_array_equal, restored, layer)


def filled(build):
    """A layer with random parameters, at none of the cost of compiling its initialisers."""
    return jax.tree.map(lambda a: jax.device_put(normal(0, a.shape)), nnx.eval_shape(build))


def program(layer, case):
    """Equal text means equal results, with nothing compiled."""
    return lowered_for_cpu(lambda layer: layer(*case.arrays, **case.options), layer)


@cases(TWINS)
def test_a_layer_survives_pickle_and_deepcopy(case):
    layer = filled(case.nnx)
    for copied in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        jax.tree.map(np.testing.assert_array_equal, copied, layer)  # which compares fields too
        assert program(copied, case) == program(layer, case)
    assert pickle.loads(pickle.dumps(nnx.graphdef(layer))) == nnx.graphdef(layer)


def test_a_pickle_leaves_out_the_initialisers():
    def twenty(key, shape, dtype):
        return np.full(shape, 20, dtype)

    layer = jd.nnx.Normalize(2, use_scale=True, scale_init=twenty, rngs=nnx.Rngs(0))
    restored = pickle.loads(pickle.dumps(layer))
    assert restored.scale[...].tolist() == [20, 20]
    assert layer.scale_init == twenty
    assert copy.deepcopy(layer).scale_init(KEY, (1,), int) == 20
    with pytest.raises(ValueError, match="initialisers are not pickled"):
        restored.scale_init(KEY, (1,), int)


def test_a_sublayer_can_be_replaced():
    def forward():
        layer = jd.nnx.DCNv3(6, 6, group=2, rngs=nnx.Rngs(0))
        layer.output_proj = nnx.Linear(6, 3, rngs=nnx.Rngs(1))
        return layer(X)

    assert jax.eval_shape(forward).shape == (2, 5, 4, 3)


def test_the_order_of_positional_fields():
    names = [field.name for field in dataclasses.fields(jd.linen.DeformConv)]
    assert names[:4] == ["features", "kernel_size", "strides", "padding"]
    names = list(inspect.signature(jd.nnx.DeformConv.__init__).parameters)
    assert names[1:5] == ["in_features", "out_features", "kernel_size", "strides"]


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        # Twice the channels would pass for twice the weight groups.
        ("DeformConv", (np.ones((2, 5, 4, 12)), X), "x must have 6 channels, as in_features says"),
        ("DeformConv, guided", (X,), "guide must have 2 channels, as guide_features says"),
        ("DCNv3", (X.transpose(0, 3, 1, 2),), "Is it channels-first"),
        ("DCNv4", (X[..., :3],), "x must have 6 channels"),
        ("DeformRoIPool", ([X[..., :3]], BOXES[:, :, 0]), "x must have 6 channels"),
        ("DepthwiseConv", (X[..., :3],), "x must have 6 channels"),
        ("Normalize", (X[..., :1],), "x must have 6 channels"),
        ("DeformAttention", (QUERY, BOXES, np.ones((2, 30, 6))), "value must have 7 channels"),
    ],
)
def test_wrong_channels(name, arrays, message):
    with pytest.raises(ValueError, match=message):
        nnx.eval_shape(lambda: TWINS[name].nnx()(*arrays, **TWINS[name].options))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rngs: jd.nnx.DeformConv(4, 4, 3, rngs=rngs), r"Write \(3, 3\)"),
        (lambda rngs: jd.nnx.DeformConv(4, 4, (3, 3), padding="WRAP", rngs=rngs), "padding must"),
        (lambda rngs: jd.nnx.DCNv4(4, 8, without_pointwise=True, rngs=rngs), "must have 8 chan"),
        (lambda rngs: jd.nnx.DCNv3(4, 4, (2, 2), remove_center=True, rngs=rngs), "needs odd sizes"),
        (lambda rngs: jd.nnx.Normalize(use_scale=True, rngs=rngs), "in_features must be a pos"),
        (lambda _: jd.nnx.Normalize(4, use_scale=True), "needs rngs"),
    ],
)
def test_wrong_fields_fail_in_the_constructor(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(nnx.Rngs(0))


MISSPELT = {
    "activation": "sliu",
    "axis": "last",
    "block": 2,
    "border": "zero",
    "dtype": "bflaot16",
    "dw_kernel_size": (3,),
    "epsilon": -1.0,
    "factor": 1.5,
    "hidden_features": 0.5,
    "implementation": "palas",
    "kernel_dilation": 0,
    "method": "nearest",
    "offset_scale": "1",
    "ord": "l2",
    "order": "taps",
    "output_size": (7, 7, 7),
    "padding": "SAEM",
    "precision": "hihgest",
    "sampling_ratio": -1,
    "size": 7,
    "spatial_scale": 0,
    "strides": (1, 1, 1),
}


@cases({name: TWINS[name] for name in jd.nnx.__all__})
def test_a_misspelt_option_fails_in_the_constructor(case):
    names = {field.name for field in dataclasses.fields(case.linen())} & MISSPELT.keys()
    if case.name == "DepthwiseConv":
        names.remove("precision")  # which it never reads
    assert len(names) >= 3
    for name in sorted(names):
        wrong = dataclasses.replace(case, fields=case.fields | {name: MISSPELT[name]})
        with pytest.raises((ValueError, TypeError), match=f"(?i){name}|data type"):
            wrong.nnx()


def test_an_upsampling_layer_can_get_its_size_later():
    layer = jd.nnx.UpsampleNearest()
    layer.size = np.array([7, 9])
    assert jax.eval_shape(layer, X).shape == (2, 7, 9, 6)


def test_to_nnx_errors():
    layer = jd.linen.DCNv4(6, group=2)
    params = randomised(layer, X)["params"]
    for variables, message in [
        (params, 'variables must be {"params"'),
        ({"params": {"value_proj": params["value_proj"]}}, "lacks .* 'offset_mask/kernel'"),
        ({"params": params | {"output_proj": {}}}, r"'output_proj/bias' .* \(6,\), .* nothing"),
        ({"params": params | {"extra": np.ones(2)}}, r"'extra' the layer needs nothing"),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.convert.to_nnx(layer, variables)
    with pytest.raises(TypeError, match=r"one of jaxdeform\.linen's"):
        jd.convert.to_nnx(jd.nnx.UpsampleNearest(2), {})
