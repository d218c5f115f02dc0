"""`convert.load` on worked values: names, forms of input, and refusals. It needs no torch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict
from jax.sharding import NamedSharding, PartitionSpec

import jaxdeform as jd
from jaxdeform.convert import load
from tests.convert.test_convert import CHECKPOINTS, FIELDS
from tests.support.harness import normal


class Holder(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, nnx.data(part))


def abstract(layer, *sizes, **fields):
    return nnx.eval_shape(lambda: layer(*sizes, **fields, rngs=nnx.Rngs(0)))


def linear(**options):
    return nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, **options, rngs=nnx.Rngs(0))


def entries(*names):
    """For each module, a weight of [[n, 10]] and a bias of -n, where n counts from 2."""
    pairs = [{f"{m}.weight": [[n, 10.0]], f"{m}.bias": [-1.0 * n]} for n, m in enumerate(names, 2)]
    return {key: np.array(value) for pair in pairs for key, value in pair.items()}


def numbers(*layers):
    return [layer.kernel[...][0, 0].item() for layer in layers]


def test_containers_have_torchs_names():
    a, b, c, d, e = (linear() for _ in range(5))
    model = Holder(
        layers=nnx.List([a]),
        stack=nnx.Sequential(nnx.relu, nnx.Sequential(b), nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
        heads=nnx.Dict(box=c),
        plain=[(d,), {"last": e}],
        seen=nnx.Intermediate(jnp.zeros(1)),
    )
    a.parent = model
    load(model, entries("layers.0", "stack.1.0", "heads.box", "plain.0.0", "plain.1.last"))
    assert numbers(a, b, c, d, e) == [2, 3, 4, 5, 6]
    assert (a.kernel[...].tolist(), a.bias[...].tolist()) == ([[2], [10]], [-2])


def test_other_variables_keep_their_names_and_layouts():
    model = Holder(kernel=nnx.Param(jnp.zeros((2, 2))), index=nnx.Variable(jnp.zeros(2, int)))
    state_dict = {"kernel": [[1.0, 2.0], [3.0, 4.0]], "index": np.array([2**24 + 1, 0])}
    load(model, state_dict)
    assert model.kernel[...].tolist() == [[1, 2], [3, 4]]
    assert model.index[...].tolist() == [2**24 + 1, 0]
    with pytest.raises(ValueError, match="'index' has values that the model's int32 cannot hold"):
        load(model, state_dict | {"index": np.array([2**40, 0])})


@pytest.mark.parametrize(
    ("rename", "stored"),
    [
        ({"module": ""}, ["module.a", "module.b"]),
        ({"net.body.": "", "net.head": "b"}, ["net.body.a", "net.head"]),
        ({"a": "b", "b": "a"}, ["b", "a"]),
        ({"x": "a", "x.1": "b", "x.10": None}, ["x", "x.1", "x.10"]),
        ({"^b": ""}, ["b.a", "b.b"]),
        ({"^x.a": "a", "^": "b", "x": ""}, ["x.a", "x"]),
        ({"^a": None, "x": ""}, ["x.a", "b", "a"]),
        (lambda key: None if "C" in key else key.lower(), ["A", "B", "C"]),
    ],
)
def test_rename(rename, stored):
    model = Holder(a=linear(), b=linear())
    load(model, entries(*stored), rename=rename)
    assert numbers(model.a, model.b) == [2, 3]


def test_one_error_lists_everything_and_changes_nothing():
    model = Holder(good=linear(), encoder=linear(), head=linear(), quantised=linear())
    state_dict = entries("good", "encodr", "old", "quantised") | {7: 0}
    state_dict |= {"old.weight": np.ones((5, 2)), "quantised.weight": np.ones((1, 2), np.int8)}
    with pytest.raises(ValueError) as error:
        load(model, state_dict, rename={"old": "head"})
    assert "'quantised.weight' has dtype int8" in str(error.value).splitlines()[2]
    assert str(error.value).splitlines()[3:] == [
        "Missing (2):",
        "  'encoder.bias'; nearest: 'encodr.bias'",
        "  'encoder.weight'; nearest: 'encodr.weight'",
        "Unused (3):",
        "  'encodr.weight'; nearest: 'encoder.weight'",
        "  'encodr.bias'; nearest: 'encoder.bias'",
        "  7",
        "Misshapen (1):",
        "  'head.weight' (renamed from 'old.weight') has shape (5, 2), but the model needs (1, 2)",
    ]
    assert numbers(model.good, model.quantised) == [1, 1] and model.head.bias[...] == 0


def test_without_strict_what_fits_is_loaded():
    model = Holder(a=linear(), b=linear(), c=linear(use_bias=False))
    state_dict = entries("a", "c") | {"c.weight": np.ones((5, 2))}
    with pytest.warns(UserWarning, match=r"'c\.weight' has shape \(5, 2\)"):
        found = load(model, state_dict, strict=False)
    assert found == (["b.bias", "b.weight"], ["c.bias"], {"c.weight": ((5, 2), (1, 2))})
    assert numbers(model.a, model.b, model.c) == [2, 1, 1]
    with pytest.raises(ValueError, match=r"'a\.bias' has dtype int"):
        load(model, entries("b") | {"a.bias": np.ones(1, int)}, strict=False)
    assert numbers(model.b) == [1]


@pytest.mark.parametrize(
    ("state_dict", "options", "message"),
    [
        (entries("module.a"), {}, r"DataParallel .* rename=\{'module': ''"),
        ({"state_dict": entries("a")}, {}, "under 'state_dict', pass that entry"),
        ({"a.weight": np.ones((1, 2))}, {}, "use_bias=False"),
        (entries("a", "b"), {"rename": {"b": "a"}}, r"gives both 'a\.weight' and 'b\.weight'"),
        (entries("a"), {"rename": [("b", "a")]}, "rename must be a function of a key, or map"),
        (entries("a"), {"rename": {"": "a"}}, "rename must be"),
        (entries("a"), {"rename": len}, "rename must give a string or None"),
        (entries("a"), {"rename": {"a": ()}}, "rename must be"),
        (entries("a"), {"rename": {"a": ("a", "b")}}, r"rows into 2 equal parts, but it is \(1,"),
        (entries("a"), {"strict": "False"}, "strict must be True or False"),
        (entries("a"), {"allow_same_padding": "no"}, "allow_same_padding must be True or False"),
        (entries("a"), {"mask_scale": 0}, "mask_scale must be above zero"),
        (entries("a"), {"mask_scale": 2}, "mask_scale is for a modulated DeformConv"),
        (entries("net.a"), {"strict": False}, r"nothing was loaded\.\n.* rename=\{'\^net': ''\}"),
        ({}, {"strict": False}, "nothing was loaded"),
        (entries("a"), {"source": "timm"}, "source must be one of"),
        ("model.pth", {}, "state_dict must map names to arrays"),
    ],
)
def test_the_cause_is_named(state_dict, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(Holder(a=linear()), state_dict, **options)


def test_a_linen_model_is_refused():
    with pytest.raises(TypeError, match=r"model must be an NNX module.* use load_linen"):
        load(jd.linen.Normalize(), {})


def test_a_tied_variable_needs_one_name_and_stays_tied():
    model = Holder(a=linear(), b=linear())
    model.b.bias, model.again = model.a.bias, model.a
    state_dict = entries("b", "again")
    with pytest.raises(ValueError, match=r"ties 'b\.bias' and 'again\.bias', but their values"):
        load(model, state_dict)
    for change in ({"again.bias": [-2.0]}, {"again.bias": None}):
        load(model, {k: v for k, v in (state_dict | change).items() if v is not None})
        assert numbers(model.a, model.b) == [3, 2]
        assert model.a.bias is model.b.bias and model.a.bias[...] == -2


def test_values_are_copies_in_the_models_dtype():
    model = Holder(a=abstract(nnx.Linear, 2, 1, param_dtype=jnp.bfloat16), b=linear())
    state_dict = entries("a", "b") | {"b.weight": jnp.full((1, 2), 3, jnp.bfloat16)}
    state_dict["b.bias"] = np.float32([4])
    load(model, state_dict)
    state_dict["b.bias"][:] = 0
    assert (model.a.kernel[...].dtype, model.b.kernel[...].dtype) == (jnp.bfloat16, jnp.float32)
    assert numbers(model.a, model.b) == [2, 3] and model.b.bias[...] == 4
    assert not model.a.kernel[...].committed and not model.b.kernel[...].committed


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_abstract_random_state_is_filled(impl):
    def build():
        rngs = nnx.Rngs(jax.random.key(0, impl=impl))
        return Holder(a=linear(), drops=[nnx.Dropout(0.5, rngs=rngs) for _ in "ab"], rngs=rngs)

    model = nnx.eval_shape(build)
    load(model, entries("a"))
    assert jax.eval_shape(lambda: nnx.state(model)) == jax.eval_shape(lambda: nnx.state(build()))
    first, second = nnx.jit(lambda model: [drop(jnp.ones(64)) for drop in model.drops])(model)
    assert set(first.tolist()) == {0, 2} and (first != second).any()


def test_real_random_state_is_kept():
    model = Holder(a=linear(), rngs=nnx.Rngs(7))
    load(model, entries("a"))
    assert model.rngs() == nnx.Rngs(7)()


@pytest.mark.parametrize("kind", [nnx.Cache, nnx.Intermediate, jnp.asarray])
def test_what_would_stay_abstract_is_named(kind):
    model = nnx.eval_shape(lambda: Holder(a=linear(), tables=[kind(jnp.ones(2))]))
    with pytest.raises(ValueError, match=r"no values for 'tables\.0'.* without nnx\.eval_shape"):
        load(model, entries("a"))
    assert isinstance(model.a.kernel.get_value(), jax.ShapeDtypeStruct)


def test_rows_are_split_among_several_names():
    state_dict = {"qkv.weight": np.arange(6.0).reshape(3, 2), "qkv.bias": np.arange(3.0)}
    for rename in ({"qkv": ("q", "k", "v")}, lambda key: tuple(n + key[3:] for n in "qkv")):
        model = Holder(v=linear(), q=linear(), k=linear())
        load(model, state_dict, rename=rename)
        assert numbers(model.q, model.k, model.v) == [0, 2, 4] and model.v.bias[...] == 2


NORMED = {"a.weight_g": [[10.0]], "a.weight_v": [[3.0, 4.0]], "a.bias": [0.0]}


def test_a_weight_norm_is_folded_unless_the_model_keeps_its_parts():
    model = Holder(a=linear())
    assert not any(load(model, NORMED)) and model.a.kernel[...].tolist() == [[6], [8]]
    with pytest.raises(ValueError, match=r"folded from 'a\.weight_g' .* no lengths \(2,\)"):
        load(model, NORMED | {"a.weight_g": [1.0, 1.0]})
    parts = {key[2:]: nnx.Param(np.zeros_like(value)) for key, value in NORMED.items()}
    load(Holder(a=Holder(**parts)), NORMED)
    assert parts["weight_v"][...].tolist() == [[3, 4]]


def test_a_weight_is_never_normalised_twice():
    model = Holder(a=abstract(lambda rngs: nnx.WeightNorm(linear(), rngs=rngs)))
    with pytest.raises(ValueError, match=r"WeightNorm, in 'a', .* Use the plain layer"):
        load(model, NORMED, rename={"a": "a.layer_instance"})


def test_a_file_is_read_only_where_it_is_used(tmp_path):
    np.savez(tmp_path / "weights.npz", **entries("a"), unreadable=np.array([None]))
    model = Holder(a=linear())
    with np.load(tmp_path / "weights.npz") as file:
        assert load(model, file, strict=False).unused == ["unreadable"]
    assert numbers(model.a) == [2]


@pytest.mark.parametrize("build", [lambda make: make(), nnx.eval_shape], ids=["real", "abstract"])
def test_a_sharded_model_stays_sharded(build):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))
    init = nnx.with_partitioning(nnx.initializers.ones, ("model", None))
    with jax.set_mesh(mesh):
        model = build(lambda: Holder(a=nnx.Linear(2, 1, kernel_init=init, rngs=nnx.Rngs(0))))
        load(model, entries("a"))
    kernel = model.a.kernel[...]
    assert kernel.sharding.is_equivalent_to(NamedSharding(mesh, PartitionSpec("model")), 2)
    assert np.asarray(kernel).tolist() == [[2], [10]]


def random_checkpoint(source, prefix="net."):
    shapes = CHECKPOINTS[source].items()
    return {prefix + key: normal(seed, shape) for seed, (key, shape) in enumerate(shapes)}


@pytest.mark.parametrize("source", CHECKPOINTS)
def test_the_keys_tell_the_source(source):
    state_dict = random_checkpoint(source)
    layer, variables = jd.convert.from_torch(state_dict, source, "net", **FIELDS.get(source, {}))
    model = Holder(net=jd.convert.to_nnx(layer, jax.tree.map(np.zeros_like, variables)))
    load(model, state_dict)
    got = flatten_dict(nnx.to_pure_dict(nnx.state(model.net)))
    np.testing.assert_equal(jax.device_get(got), jax.device_get(flatten_dict(variables["params"])))


def deform_conv(**fields):
    return abstract(jd.nnx.DeformConv, 16, 4, (3, 3), use_bias=False, **fields)


def test_source_settles_keys_that_fit_two():
    model, state_dict = Holder(net=deform_conv()), random_checkpoint("mmcv")
    state_dict |= {"net_offset.weight": np.ones((27, 16, 3, 3)), "net_offset.bias": np.ones(27)}
    with pytest.raises(ValueError, match="keys of net fit 'mmcv' and 'detectron2'"):
        load(model, state_dict)
    unused = load(model, state_dict, source="detectron2", strict=False).unused
    assert unused == ["net.conv_offset.weight", "net.conv_offset.bias"]
    assert model.net.offset.bias[...].tolist() == [1] * 27


def test_offsets_are_never_applied_twice():
    predictor = abstract(nnx.Conv, 16, 18, (3, 3))
    model = Holder(net=deform_conv(modulated=False), net_offset=predictor)
    state_dict = {"net.weight": np.ones((4, 16, 3, 3)), "net_offset.bias": np.ones(18)}
    state_dict["net_offset.weight"] = np.ones((18, 16, 3, 3))
    with pytest.raises(ValueError, match=r"Both 'net' and 'net_offset' .* source=\"torchvision\""):
        load(model, state_dict)
    load(model, state_dict, source="torchvision")
    assert predictor.bias[...].all() and not model.net.offset.bias[...].any()


def test_a_plain_checkpoint_starts_a_deformable_model():
    model, state_dict = Holder(net=deform_conv()), {"net.weight": np.full((4, 16, 3, 3), 3.0)}
    with pytest.raises(ValueError, match=r"(?s)source=\"torchvision\".*'net\.offset\.weight'"):
        load(model, state_dict)
    with pytest.raises(ValueError, match=r"no values for 'net\.offset\.bias', 'net\.offset\.kern"):
        load(model, state_dict, strict=False)
    with pytest.raises(ValueError, match="nothing was loaded"):
        load(model, state_dict, source="torchvision", rename={"net": "nut"}, strict=False)
    nnx.update(model, jax.tree.map(lambda a: jnp.zeros(a.shape), nnx.state(model)))
    assert load(model, state_dict, strict=False).missing == ["net.offset.bias", "net.offset.weight"]
    assert (np.asarray(model.net.kernel[...]) == 3).all()


def test_fields_that_contradict_the_source_are_refused():
    with pytest.raises(ValueError, match=r"In net: kernel_dilation must be 1"):
        load(Holder(net=deform_conv(kernel_dilation=2)), random_checkpoint("dcnv2"))
    model = abstract(jd.nnx.DeformAttention, 16, 16, num_heads=2, num_levels=3)
    state_dict = random_checkpoint("transformers", "")
    assert not any(load(model, state_dict | {"n_points_scale": np.full(12, 0.25)}))
    with pytest.raises(ValueError, match=re.escape("'n_points_scale' holds [0.333, 0.333,")):
        load(model, state_dict | {"n_points_scale": 1 / np.repeat([3, 6, 3], [3, 6, 3])})
