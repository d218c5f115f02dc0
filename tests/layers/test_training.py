"""The training helpers."""

import pathlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict

import jaxdeform as jd
from jaxdeform.training import flow_to_offset, make_deformable, scale_offset_updates
from tests.layers.test_linen import randomised
from tests.support.harness import assert_close, normal

X = normal(0, (2, 6, 8, 4))


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"kernel_size": (3, 3), "strides": 2, "feature_group_count": 2}, {"offset_groups": 4}),
        ({"kernel_size": (3, 2), "padding": 2, "kernel_dilation": 2}, {"mask_scale": 1.0}),
        ({"kernel_size": 3, "padding": "CAUSAL", "use_bias": False}, {"modulated": False}),
        ({"kernel_size": (3, 2), "padding": "CIRCULAR", "strides": 2}, {}),
    ],
)
def test_a_conv_made_deformable_keeps_its_output(options, fields):
    conv = nn.Conv(6, **options)
    trained = randomised(conv, X)
    want = jax.jit(conv.apply)(trained, X)
    layer, variables = make_deformable(conv, trained, **fields)
    assert all(getattr(layer, name) == value for name, value in fields.items())

    conv = nnx.eval_shape(lambda: nnx.Conv(4, 6, **options, rngs=nnx.Rngs(0)))
    nnx.update(conv, trained["params"])
    both = nnx.jit(lambda variables, twin, x: (layer.apply(variables, x), twin(x)))
    assert_close(both(variables, make_deformable(conv, **fields), X), (want, want), 1e-5)


@pytest.mark.parametrize(
    ("conv", "variables", "fields", "message"),
    [
        (nn.Conv(4, (3,), input_dilation=2), True, {}, "conv sets input_dilation"),
        (nn.Conv(4, (3,), mask=np.ones((3, 4, 4))), True, {}, "conv sets mask"),
        (nn.Conv(4, (3,), conv_general_dilated_cls=object), True, {}, "sets conv_general_dilated_"),
        (nn.Conv(4, (3,), promote_dtype=print), True, {}, "conv sets promote_dtype"),
        (nn.Conv(4, (3,), padding="SAME_LOWER"), True, {}, "padding must be"),
        (nn.Conv(4, (3,)), True, {"strides": 2}, "multiple values .* 'strides'"),
        (nn.Conv(4, (3,)), False, {}, "and no variables"),
        (nn.ConvTranspose(4, (3,)), True, {}, "but got .*ConvTranspose"),
    ],
)
def test_make_deformable_refuses_what_would_change_the_output(conv, variables, fields, message):
    variables = {"params": {"kernel": np.ones((3, 4, 4))}} if variables else None
    with pytest.raises((ValueError, TypeError), match=message):
        make_deformable(conv, variables, **fields)


class Doubling:
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_subclass_that_computes_something_else_is_refused():
    class Doubled(Doubling, nnx.Conv):
        pass

    class LinenDoubled(Doubling, nn.Conv):
        pass

    class Centred(nn.Conv):
        def param(self, *args):
            value = super().param(*args)
            return value - value.mean()

    conv = Doubled(4, 4, 3, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    for model in (conv, nnx.List([conv])):
        with pytest.raises(ValueError, match="Doubled has a __call__ of its own"):
            make_deformable(model)
    for subclass, method in ((LinenDoubled, "__call__"), (Centred, "param")):
        with pytest.raises(ValueError, match=f"{subclass.__name__} has a {method} of its own"):
            make_deformable(subclass(4, (3,)), {"params": {"kernel": np.ones((3, 4, 4))}})


def test_a_subclass_that_only_sets_fields_is_taken():
    class Wide(nnx.Conv):
        def __init__(self):
            super().__init__(4, 4, 5, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    class LinenWide(nn.Conv):
        kernel_size: tuple = (5,)
        kernel_init: nn.initializers.Initializer = nn.initializers.ones

    layer, _ = make_deformable(LinenWide(4), {"params": {"kernel": np.ones((5, 4, 4))}})
    assert layer.kernel_size == make_deformable(Wide()).kernel_size == (5,)


def test_a_result_in_another_dtype_is_refused():
    options = {"kernel_init": nnx.initializers.ones, "preferred_element_type": jnp.float32}
    with pytest.raises(ValueError, match="conv sets preferred_element_type"):
        make_deformable(nnx.Conv(4, 4, 1, dtype=jnp.bfloat16, **options, rngs=nnx.Rngs(0)))
    layer = make_deformable(nnx.Conv(4, 4, 1, **options, rngs=nnx.Rngs(0)))
    assert jax.eval_shape(lambda: layer(X)).dtype == jnp.float32


def test_a_lone_conv_is_left_as_it_was():
    conv = nnx.Conv(4, 4, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    layer = make_deformable(conv, mask_scale=1.0)
    assert (conv.kernel[...] == 1).all() and (layer.kernel[...] == 2).all()


class Net(nnx.Module):
    def __init__(self, rngs):
        def conv(size):
            return nnx.Conv(4, 4, size, bias_init=nnx.initializers.ones, rngs=rngs)

        self.stem, self.point = conv((3, 3)), conv((1, 1))
        self.body = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), conv((1, 3)), self.stem)
        self.pair = nnx.data((conv((3, 3)), jd.nnx.DeformConv(4, 4, (3, 1), rngs=rngs)))
        self.pair[0].kernel = self.stem.kernel

    def __call__(self, x):
        return self.pair[1](self.pair[0](self.body(self.point(self.stem(x)))))


@pytest.fixture(scope="module")
def net():
    return nnx.jit(lambda: Net(nnx.Rngs(0)))()


def deformable(model):
    return {path for path, m in nnx.iter_modules(model) if isinstance(m, jd.nnx.DeformConv)}


@pytest.mark.parametrize("fields", [{}, {"mask_scale": 1.0, "offset_groups": 2}])
def test_a_model_made_deformable_keeps_its_output(net, fields):
    copy = make_deformable(net, **fields)
    assert deformable(copy) == {
        ("body", "layers", 1),
        ("body", "layers", 2),
        ("pair", 0),
        ("pair", 1),
    }
    assert deformable(net) == {("pair", 1)} and copy.stem is copy.body.layers[2]
    assert all(getattr(copy.stem, name) == value for name, value in fields.items())
    assert_close(*nnx.jit(lambda copy, net: (copy(X), net(X)))(copy, net), 1e-5)


@pytest.mark.parametrize("mask_scale", [2.0, 1.0])
def test_the_copy_keeps_its_ties_and_shares_nothing(net, mask_scale):
    copy = make_deformable(net, mask_scale=mask_scale)
    assert_close(copy.stem.kernel[...], 2 / mask_scale * net.stem.kernel[...], 1e-6)
    assert copy.stem.kernel is copy.pair[0].kernel
    copy.stem.bias[...] += 1
    copy.point.bias[...] += 1
    assert net.stem.bias[...].tolist() == net.point.bias[...].tolist() == [1] * 4


def test_a_kernel_that_a_plain_conv_shares_cannot_be_scaled(net):
    where = nnx.PathContains("pair")
    with pytest.raises(ValueError, match=r"\('pair', 0\) .* \('body', 'layers', 2\) uses too"):
        make_deformable(net, where=where, mask_scale=1.0)
    copy = make_deformable(net, where=where)
    assert copy.stem.kernel is copy.pair[0].kernel


def test_where_picks_by_path_or_by_layer(net):
    for where in (nnx.PathContains("point"), lambda path, conv: conv.kernel_size == (1, 1)):
        assert deformable(make_deformable(net, where=where)) == {("point",), ("pair", 1)}
    assert deformable(make_deformable(net.point, where=lambda path, conv: True)) == {()}


def test_what_cannot_be_done_to_a_model_is_named(net):
    with pytest.raises(ValueError, match=r"picks none of the model's 4 .*\('point',\)"):
        make_deformable(net, where=nnx.PathContains("offset"))
    with pytest.raises(ValueError, match=r"at \('body', 'layers', 1\) .* offset_groups"):
        make_deformable(net, offset_groups=3)
    with pytest.raises(ValueError, match="only the shapes of its weights"):
        make_deformable(nnx.eval_shape(lambda: net))
    with pytest.raises(TypeError, match="where must be a function"):
        make_deformable(net, where="stem")
    with pytest.raises(TypeError, match="where is for an NNX model"):
        make_deformable(nn.Conv(4, (3,)), {"params": {}}, where=nnx.PathContains("stem"))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.stack = nnx.List([jd.nnx.DeformConv(4, 4, (1,), rngs=rngs)])
        self.v3, self.v4 = jd.nnx.DCNv3(4, 4, rngs=rngs), jd.nnx.DCNv4(4, 4, rngs=rngs)
        self.attention = jd.nnx.DeformAttention(4, 4, 1, rngs=rngs)
        self.pool = jd.nnx.DeformRoIPool(4, 1, hidden_features=2, rngs=rngs)
        self.offset_head = nnx.Linear(4, 4, rngs=rngs)  # only whole names count


@pytest.mark.parametrize("as_tree", [lambda state: state, nnx.to_pure_dict], ids=["nnx", "linen"])
def test_only_the_predictors_updates_are_scaled(as_tree):
    state = nnx.state(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))
    ones = as_tree(jax.tree.map(lambda a: np.ones(a.shape, a.dtype), state))
    optimizer = optax.chain(optax.adam(1.0), scale_offset_updates(0.25))
    updates = jax.jit(lambda ones: optimizer.update(ones, optimizer.init(ones))[0])(ones)
    steps = flatten_dict(updates if isinstance(updates, dict) else nnx.to_pure_dict(updates))
    slow = [("stack", 0, "offset"), ("v3", "offset"), ("v4", "offset_mask")]
    slow.append(("attention", "sampling_offsets"))
    slow += [("pool", "offset_fc", name) for name in ("fc1", "fc2", "fc3")]
    assert set(slow) < {path[:-1] for path in steps}
    for path, step in steps.items():
        np.testing.assert_allclose(step, -0.25 if path[:-1] in slow else -1, rtol=1e-4)


def test_a_predictor_may_be_a_stack():
    def tree(slow):
        stack = {"layers_0": {"kernel": slow}, "layers_1": {"scale": nn.Partitioned(slow, ())}}
        return {"a": {"offset": stack, "kernel": 1.0}, "b": {"offset_0": {"bias": slow}}}

    slowed = scale_offset_updates(0.25)
    assert slowed.update(tree(1.0), slowed.init(tree(1.0)))[0] == tree(0.25)


def guides_alignment():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "porting.md").read_text()
    names = {"jd": jd, "jnp": jnp, "nnx": nnx}
    exec(re.search(r"(?s)```python\n(class Alignment.*?)```", page)[1], names)
    return names["Alignment"]


def test_the_guides_alignment_starts_still_and_is_slowed():
    model = nnx.jit(lambda: guides_alignment()(2, 2, rngs=nnx.Rngs(0)))()
    assert not nnx.jit(lambda stack: stack(normal(0, (1, 3, 3, 10))))(model.offset).any()
    ones, slowed = jax.tree.map(lambda _: 1.0, nnx.state(model)), scale_offset_updates(0.25)
    updates, _ = slowed.update(ones, slowed.init(ones))
    assert jax.tree.leaves(updates["offset"]) == [0.25] * 8
    assert jax.tree.leaves([updates["kernel"], updates["bias"]]) == [1, 1]


@pytest.mark.parametrize("box", [jnp.asarray, nnx.Param, lambda a: nn.Partitioned(a, (None,))])
def test_scaling_no_predictor_is_an_error(box):
    with pytest.raises(ValueError, match="found no offset predictor"):
        scale_offset_updates(0.1).init({"norm": {"offset": box(jnp.ones(2))}})


def test_a_schedule_goes_through_inject_hyperparams():
    schedule, ones = optax.linear_schedule(0.5, 1, 10), {"offset": {"bias": jnp.ones(1)}}
    with pytest.raises(TypeError, match="factor must be a number"):
        scale_offset_updates(schedule)
    slowed = optax.inject_hyperparams(scale_offset_updates)(schedule)
    assert slowed.update(ones, slowed.init(ones))[0]["offset"]["bias"] == 0.5


def test_a_layer_follows_the_flow():
    conv = nn.Conv(3, (3, 2), padding="VALID")
    trained = randomised(conv, X)
    layer, variables = make_deformable(conv, trained, offset_groups=2)
    right_2_down_1 = jnp.broadcast_to(jnp.array([2.0, 1.0]), (2, 4, 7, 2))
    got = jax.jit(layer.apply)(variables, X, None, flow_to_offset(right_2_down_1, (3, 2), 2))
    assert_close(got[:, :-1, :-2], conv.apply(trained, X[:, 1:, 2:]), 1e-5)


def test_a_channels_first_flow_is_refused():
    with pytest.raises(ValueError, match=r"flow must end in .* Is it channels-first"):
        flow_to_offset(np.ones((1, 2, 5, 5)), (3, 3))
