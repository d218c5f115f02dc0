"""Layers take their fields and their arrays in the forms that ported code holds them in."""

import dataclasses
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from jaxdeform._layers.fields import own_fields
from tests.convert.test_convert import CHECKPOINTS, load
from tests.layers.test_linen import KEY
from tests.layers.test_linen_sampling import LEVELS
from tests.layers.test_nnx import TWINS, X, filled
from tests.support.harness import assert_close, bf16, cases, lowered_for_cpu, normal

WINDOW = {"strides": (2, 1), "padding": ((1, 0), (1, 2)), "kernel_dilation": (1, 2)}
MORE_FIELDS = {
    "DeformConv": WINDOW | {"mask_scale": 1.5},
    "DCNv3": WINDOW | {"kernel_size": (3, 1), "offset_scale": 0.5},
    "DCNv4": WINDOW,
    "DeformAttention": {},
    "DeformRoIPool": {"spatial_scale": (0.5,), "offset_scale": 0.25},
    "DepthwiseConv": WINDOW,
    "Normalize": {"axis": (1, 2), "epsilon": 0.25},
    "UpsampleNearest": {"size": None, "factor": (2, 3)},
    "BlockExpand": WINDOW,
}
CASES = {
    name: dataclasses.replace(TWINS[name], fields=TWINS[name].fields | fields)
    for name, fields in MORE_FIELDS.items()
}


@pytest.fixture(params=["numpy", "torch"])
def array(request):
    return np.array if request.param == "numpy" else pytest.importorskip("torch").tensor


def held_by(array, fields):
    """The fields, with each number or tuple as one array, and again as a list of them."""
    numbers = {name: value for name, value in fields.items() if value is not None}
    whole = {name: array(value) for name, value in numbers.items()}
    lists = {name: list(map(array, v)) for name, v in numbers.items() if isinstance(v, tuple)}
    return fields | whole, fields | lists


@cases(CASES)
def test_fields_may_be_arrays(case, array):
    structure = jax.tree.structure(nnx.eval_shape(case.nnx))  # which is all that `jit` knows of it
    for fields in held_by(array, case.fields):
        held = dataclasses.replace(case, fields=fields, sizes=held_by(array, case.sizes)[0])
        assert held.linen() == case.linen() and hash(held.linen()) == hash(case.linen())
        assert jax.tree.structure(nnx.eval_shape(held.nnx)) == structure


def test_a_subclass_keeps_its_own_arrays():
    class Shifted(jd.linen.UpsampleNearest):
        shift: np.ndarray | None = None

    layer = Shifted(np.array([2, 2]), shift=np.ones(3))
    assert layer.factor == (2, 2) and isinstance(layer.shift, np.ndarray)


def test_a_precision_may_be_a_named_tuple():
    algorithm = jax.lax.DotAlgorithm(np.float32, np.float32, np.float32)
    layer = nnx.eval_shape(lambda: jd.nnx.DCNv4(4, 4, precision=algorithm, rngs=nnx.Rngs(0)))
    assert layer.precision is algorithm


@cases(CASES | {"guided": TWINS["DeformConv, guided"]})
def test_a_call_takes_tensors(case):
    torch = pytest.importorskip("torch")
    linen, layer = case.linen(), filled(case.nnx)
    variables = {"params": nnx.to_pure_dict(nnx.state(layer))}

    def results(array):
        arrays = [array(a) for a in case.arrays]
        options = {name: array(np.array(value)) for name, value in case.options.items()}
        return layer(*arrays, **options), linen.apply(variables, *arrays, **options)

    def tensor(array):
        return torch.tensor(array, requires_grad=array.dtype == np.float32)

    assert_close(*jax.jit(lambda: (results(tensor), results(np.array)))(), 1e-6)


def test_a_tensor_may_be_bfloat16():
    x = pytest.importorskip("torch").tensor([[[1.5, -3.0]]]).bfloat16()
    y = jd.nnx.UpsampleNearest((1, 2))(x)
    assert y.dtype == bf16 and y.tolist() == [[[1.5, -3.0]] * 2]


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("mmcv", WINDOW | {"offset_groups": 1}),
        ("dcnv2", {"kernel_dilation": (1, 1)}),
        ("dcnv3", {"kernel_size": (3, 3), "kernel_dilation": 2, "group": 2}),
        ("transformers", {"num_heads": 2, "num_levels": 3, "num_points": (3, 6, 3)}),
    ],
)
def test_the_fields_of_from_torch_may_be_arrays(source, fields, array):
    want, _ = load(source, CHECKPOINTS[source], **fields)
    for held in held_by(array, fields):
        assert load(source, CHECKPOINTS[source], **held)[0] == want


def test_the_helpers_take_arrays(array):
    flow = array(np.float32([[[3, 1]]]))
    assert jd.training.flow_to_offset(flow, array([1, 2]), array(1)).tolist() == [[[1, 3, 1, 3]]]

    conv = nn.Conv(4, array([3, 2]), strides=array([2, 1]), use_bias=False)
    layer, _ = jd.training.make_deformable(conv, {"params": {"kernel": np.ones((3, 2, 1, 4))}})
    assert (layer.kernel_size, layer.strides) == ((3, 2), (2, 1))

    arrays = [array(normal(0, s)) for s in [(1, 1, 4, 4), (1, 2, 3, 6), (5, 1, 1, 1), (5,)]]
    options = array([2, 1]), array(1), array([1, 1])
    assert jax.eval_shape(lambda: jd.convert.deform_conv2d(*arrays, *options)).shape == (1, 5, 3, 6)


def test_default_is_bilinear():
    def program(method):
        fields = {"num_heads": 2, "num_levels": 2, "num_points": 6, "method": method}
        layer, variables = load("transformers", CHECKPOINTS["transformers"], **fields)
        twin = jd.convert.to_nnx(layer, variables)
        arguments = normal(0, (3, 16)), normal(1, (3, 1, 2)), normal(2, (30, 16)), LEVELS

        def both():
            return layer.apply(variables, *arguments, mutable="intermediates"), twin(*arguments)

        return lowered_for_cpu(both)

    assert program("default") == program("bilinear") != program("discrete")


KEEP = np.array([True, False, True])


def attend(mask):
    """Each of three queries reads one pixel, so the result is the masked value."""
    layer = jd.linen.DeformAttention(1, 1, 1, 1, 0.0, use_value_proj=False, use_output_proj=False)
    boxes = np.float32([[[x / 6, 0.5, 1, 1]] for x in (1, 3, 5)])
    arguments = X[0, 0, :3], boxes, np.float32([[1], [2], [3]]), [(1, 3)], mask
    return layer.init_with_output(KEY, *arguments)[0].ravel()


@pytest.mark.filterwarnings("error")
def test_a_mask_keeps_where_it_is_true_or_one():
    known = [
        KEEP,
        KEEP * 2**32,
        jnp.asarray(KEEP, jnp.int8),
        KEEP * 1,
        KEEP * np.uint8(255),
        KEEP.tolist(),
    ]
    run = jax.jit(lambda traced: [attend(mask) for mask in known + traced])
    np.testing.assert_allclose(run([KEEP, KEEP * 1]), [[1, 0, 3]] * 8, atol=1e-6)


@pytest.mark.parametrize("mask", [KEEP * 1.0, np.where(KEEP, 0, -np.inf), np.zeros(3)], ids=str)
def test_a_float_mask_is_refused_since_it_may_be_additive(mask, array):
    for call in (lambda: attend(array(mask)), lambda: jax.jit(attend)(mask)):
        with pytest.raises(TypeError, match=r"booleans or integers.* Pass `mask == 0`"):
            jax.eval_shape(call)


def test_a_negative_entry_is_refused_if_it_is_known_and_else_gives_nan(array):
    mask = np.where(KEEP, 0, -10_000)
    for held in (array(mask), jax.device_put(mask)):
        with pytest.raises(ValueError, match=r"holds -10000\. Pass `mask == 0`"):
            jax.eval_shape(lambda held=held: attend(held))
    assert np.isnan(jax.jit(attend)(mask)[1])


@pytest.mark.parametrize("name", sorted(set(jd.linen.__all__) - {"UpsampleNearest"}))
def test_a_string_is_no_flag(name):
    flags = [field for field, kind in own_fields(getattr(jd.linen, name)).items() if kind is bool]
    assert flags
    for flag, build in itertools.product(flags, ["linen", "nnx"]):
        case = dataclasses.replace(CASES[name], fields=CASES[name].fields | {flag: "False"})
        with pytest.raises(TypeError, match=f"{flag} must be True or False"):
            case.linen() if build == "linen" else filled(case.nnx)
