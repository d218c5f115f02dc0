"""RoI pooling beside PyTorch: torchvision's function, and mmcv's layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from tests.convert.test_load import Holder, abstract
from tests.support.harness import (
    assert_close,
    check,
    lowered_for_cpu,
    normal,
    thorough,
    torch_oracle,
    wide,
)

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from tests.support.torch_modules import DeformRoIPool, randomised  # noqa: E402

X = normal(0, (3, 2, 7, 9))
# In no order, with none on image 1. One box is partly outside, and one is under a pixel.
ROWS = np.float32(
    [[2, 1.3, 2.1, 14.2, 11.4], [0, -5.2, 3.3, 9.1, 17.9], [2, 6.1, 6.2, 6.9, 7.3], [0, 3, 2, 8, 9]]
)


def in_torchvision(boxes, *options):
    boxes = jax.tree.map(torch.tensor, wide(boxes))
    return lambda input: torchvision.ops.roi_align(input, boxes, *options)


@pytest.mark.parametrize("options", [((2, 3), 0.5), thorough((2, 0.5, 2, True))])
def test_rows_against_torchvision(options, implementation):
    def ours(input):
        return jd.convert.roi_align(input, ROWS, *options, implementation=implementation)

    check(ours, torch_oracle(in_torchvision(ROWS, *options)), {"input": X})


def test_a_traced_list_against_torchvision():
    boxes = [ROWS[:3, 1:], ROWS[:0, 1:], ROWS[3:, 1:]]
    y = jax.jit(jd.convert.roi_align, static_argnums=(2, 3, 4))(X, boxes, 2, 0.5, 0)
    assert_close(y, in_torchvision(boxes, 2, 0.5, 0)(torch.tensor(wide(X))), 1e-5)


@pytest.mark.thorough
def test_a_traced_image_that_is_none_gives_nan_for_its_box(implementation):
    rows = np.tile(ROWS[:1], (7, 1))
    rows[1:, 0] = -1, -2, 3, 0.5, 1e20, np.nan
    pool = functools.partial(jd.convert.roi_align, output_size=2, implementation=implementation)
    y, pullback = jax.vjp(lambda x: jax.jit(pool)(x, rows), X)
    want = torch_oracle(in_torchvision(rows[:1], 2))(wide({"input": X}), np.ones((1, 2, 2, 2)))
    assert jnp.isnan(y[1:]).all()
    assert_close((y[:1], {"input": pullback(jnp.ones_like(y))[0]}), want, 1e-5)


@pytest.mark.thorough
def test_tensors_work_as_arrays_do():
    def program(array):
        options = array([2, 3]), array(0.5), array(2), array(True)
        forms = array(ROWS), [array(ROWS[:, 1:])]
        return lowered_for_cpu(lambda: [jd.convert.roi_align(array(X), b, *options) for b in forms])

    assert program(torch.tensor) == program(np.array)


@pytest.mark.parametrize("boxes", [ROWS[:0], [], [ROWS[:0, 1:]]])
def test_no_boxes(boxes):
    assert jax.eval_shape(lambda: jd.convert.roi_align(X, boxes, (4, 5))).shape == (0, 2, 4, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": X[0]}, "input must have four axes"),
        ({"input": X[:, :0]}, "input can have no empty axis"),
        ({"boxes": ROWS[:, 1:]}, r"boxes must be \(K, 5\).* \(4, 4\)"),
        ({"boxes": [ROWS]}, r"must hold an \(L, 4\) .* \[\(4, 5\)\]"),
        ({"boxes": [ROWS[:, 1:]] * 4}, "each of input's 3 images"),
        ({"boxes": ROWS.tolist()}, "must be one array"),
        ({"boxes": ROWS + 1}, "from 0 to 2, but one starts with 3"),
        ({"boxes": torch.tensor(ROWS - 1)}, "one starts with -1"),
        ({"boxes": jnp.asarray(ROWS[:, ::-1])}, "one starts with 11.4"),
        ({"sampling_ratio": None}, "sampling_ratio must be an int, or -1"),
        ({"spatial_scale": (1, 2)}, "spatial_scale must be a number"),
        ({"output_size": (2, 0)}, "output_size must be a positive int"),
        ({"implementation": "palas"}, "implementation"),
    ],
)
def test_errors(change, message):
    arguments = {"input": X, "boxes": ROWS, "output_size": 2} | change
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: jd.convert.roi_align(**arguments))


BOXES = np.stack([ROWS[:2, 1:], ROWS[2:, 1:], ROWS[1:3, 1:]])


def in_torch(original):
    """On `X` and `BOXES`, in our layout."""
    rows = [[image, *box] for image, boxes in enumerate(BOXES) for box in boxes]
    with torch.no_grad():
        y = original(torch.tensor(wide(X)), torch.tensor(wide(np.array(rows))))
    return y.movedim(1, -1).unflatten(0, (3, 2))


@pytest.mark.parametrize(
    ("original", "fields"),
    [
        (DeformRoIPool((2, 3), 2, 5, 0.5, 0, 0.3), {"output_size": (2, 3), "offset_scale": 0.3}),
        thorough(DeformRoIPool((3, 3), 2, 4, 0.5, 2, modulated=False), {"sampling_ratio": 2}),
    ],
)
def test_from_torch_reads_mmcvs_layers(original, fields):
    state_dict = randomised(original).state_dict()
    layer, variables = jd.convert.from_torch(state_dict, "mmcv", spatial_scale=0.5, **fields)
    y = jax.jit(layer.apply)(variables, X.transpose(0, 2, 3, 1), BOXES)
    assert_close(y, in_torch(original), 1e-5)


@pytest.mark.parametrize("source", [None, "mmcv", "detectron2"])
@pytest.mark.parametrize("modulated", [False, True])
def test_load_reads_them_alike(modulated, source):
    original = randomised(DeformRoIPool((2, 2), 2, 5, modulated=modulated))
    state_dict = torch.nn.ModuleDict({"pool": original}).state_dict()
    model = Holder(pool=abstract(jd.nnx.DeformRoIPool, 2, 2, 1, None, 5, modulated))
    jd.convert.load(model, state_dict, source=source)
    _, variables = jd.convert.from_torch(state_dict, "mmcv", "pool")
    assert_close(nnx.to_pure_dict(nnx.state(model.pool)), variables["params"], 0)
