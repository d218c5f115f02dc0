"""Arguments in the forms that ported code holds them in give the programs that plain ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES
from tests.conformance import every_op
from tests.support.harness import normal

WINDOW = {"strides": (1, 2), "padding": ((1, 1), (0, 2)), "kernel_dilation": 1}
X, OFFSET, WEIGHTS = normal(0, (4, 6, 2)), normal(1, (4, 3, 18)), normal(2, (4, 3, 9))
POINTS = normal(3, (5, 6, 3, 2))
CALLS = {
    jd.deform_conv: ((X, OFFSET, normal(4, (3, 3, 2, 2))), WINDOW),
    jd.deform_im2col: ((X, OFFSET), WINDOW | {"kernel_size": (3, 3)}),
    jd.deform_aggregate: (
        (X, OFFSET, WEIGHTS),
        WINDOW | {"kernel_size": (3, 3), "offset_scale": 2.0},
    ),
    jd.depthwise_conv: ((X, normal(4, (3, 3, 1, 2))), WINDOW),
    lambda **options: jd.roi_align([X, X], WEIGHTS[0, :, :4], **options): (
        (),
        {"output_size": (2, 3), "spatial_scale": (0.5, 0.25), "sampling_ratio": 2, "aligned": False}
        | {"levels": (1, 0, 1), "offset_scale": 0.5},
    ),
    jd.normalize: ((X,), {"axis": (0, 2), "ord": 1, "epsilon": 0.5}),
    jd.upsample_nearest: ((X,), {"size": (5, 7)}),
    lambda x, factor: jd.upsample_nearest(x, factor): ((X,), {"factor": (2, 3)}),
    jd.block_expand: ((X,), WINDOW | {"block": (2, 2)}),
    jd.block_sequence: ((X,), WINDOW | {"block": (2, 2)}),
    jd.block_shrink: ((WEIGHTS,), WINDOW | {"size": (4, 6), "block": (3, 3), "ceil_mode": False}),
    lambda **options: jd.deform_attention(X, locations=POINTS, weights=POINTS[..., 0], **options): (
        (),
        {"level_shapes": ((1, 3), (1, 1)), "points": (2, 1)},
    ),
}


@pytest.fixture(params=["numpy", "jax", "torch"])
def form(request):
    if request.param == "torch":
        return pytest.importorskip("torch").tensor
    return np.array if request.param == "numpy" else jnp.array


def test_sizes_as_arrays(form):
    for op, (arrays, options) in CALLS.items():
        held = {name: form(value) for name, value in options.items()}
        programs = [
            jax.make_jaxpr(lambda o=o, op=op, a=arrays: op(*a, **o))() for o in (options, held)
        ]
        assert str(programs[0]) == str(programs[1]), op


@every_op
def test_tensors_as_arrays(example):
    torch = pytest.importorskip("torch")
    arrays = example.arrays((2,))
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    assert_array_equal(example(tensors), example(arrays), strict=True)


@every_op
def test_arrays_in_the_other_byte_order(example):
    arrays = example.arrays((2,))
    swapped = {name: np.asarray(a, a.dtype.newbyteorder()) for name, a in arrays.items()}
    assert_array_equal(example(swapped), example(arrays), strict=True)


def test_transformers_name_for_bilinear():
    example = next(e for e in EXAMPLES if e.op is jd.deform_attention)
    arrays = example.arrays((2,))
    assert_array_equal(example(arrays, method="default"), example(arrays))
