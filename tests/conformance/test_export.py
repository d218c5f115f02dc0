"""`jax.export`, at fixed sizes and at symbolic ones."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import export

import jaxdeform as jd
from jaxdeform._examples import EXAMPLES
from tests.conformance import every_op, name_of
from tests.support.harness import assert_close, normal, thorough

pytestmark = pytest.mark.filterwarnings("ignore:jaxdeform is using XLA")


def predicted(x, channels, strides=1, padding="SAME"):
    """As a model makes its offsets, whose sizes are then those of XLA's convolution."""
    x = jax.lax.stop_gradient(x)  # JAX cannot transpose that convolution at symbolic sizes
    kernel = normal(1, (3, 3, x.shape[-1], channels))
    return jax.lax.conv_general_dilated(
        x, kernel, (strides,) * 2, padding, None, None, ("NHWC", "HWIO", "NHWC")
    )


def attend(x, **options):
    batch, height, width, _ = x.shape
    value = jnp.concatenate([x.reshape(batch, -1, 1, 4), x[:, 0, :, None]], 1)
    points = x.reshape(batch, -1, 1, 2, 1, 2)
    return jd.deform_attention(
        value, [(height, width), (1, width)], points, points[..., 0], **options
    )


# Each op on an image of `(batch, height, width, 4)`.
ON_AN_IMAGE = {
    "deform_conv": lambda x, **o: jd.deform_conv(
        x, predicted(x, 18, 2), normal(2, (3, 3, 2, 4)), mask=predicted(x, 9, 2), strides=2, **o
    ),
    "deform_im2col": lambda x, **o: jd.deform_im2col(
        x,
        predicted(x, 18, padding="VALID"),
        kernel_size=(3, 3),
        padding="VALID",
        border="caffe",
        **o,
    ),
    "deform_aggregate": lambda x, **o: jd.deform_aggregate(
        x, predicted(x, 36), predicted(x, 18), **o
    ),
    "deform_attention": attend,
    "grid_sample": lambda x, **o: sum(
        jd.grid_sample(x, x[..., :2], padding_mode="reflection", align_corners=aligned, **o)
        for aligned in (False, True)
    ),
    "warp": lambda x, **o: jd.warp(x, x[..., :2], padding_mode="wrap", **o),
    "splat": lambda x, **o: jd.splat(x, x[..., :2], **o),
    "resize": lambda x, **o: jd.resize(x[:, :1, :1] * normal(2, (1, 3, 2, 4)), (2, 5), **o),
    "map_coordinates": lambda x, **o: sum(
        jd.ndimage.map_coordinates(
            x[0, ..., 0], (x[..., 0], 5 * x[..., 1]), order=2, mode=mode, **o
        )
        for mode in ("wrap", "nearest")
    ),
    "roi_align": lambda x, **o: jd.roi_align(
        [x, x[:, :1]], 200 * x[:, 0], 2, spatial_scale=(1 / 8, 1 / 16), **o
    ),
    "depthwise_conv": lambda x, **o: jd.depthwise_conv(x, normal(2, (3, 3, 1, 8)), strides=2, **o),
    "normalize": lambda x, **o: jd.normalize(x, axis=(1, 3), **o),
    "upsample_nearest": lambda x, **o: jd.upsample_nearest(
        jd.upsample_nearest(x, 2, **o), size=(x.shape[2], 5), **o
    ),
    "block_expand": lambda x, **o: jd.block_expand(x, (3, 2), strides=(1, 2), **o),
    "block_sequence": lambda x, **o: jd.block_sequence(x, (2, 2), padding=1, ceil_mode=False, **o),
    "block_shrink": lambda x, **o: jd.block_shrink(x, x.shape[1:3], (2, 2), padding="SAME", **o),
    "nms": lambda x, **o: jd.nms(x, x[..., 0], 0.1, **o)[0].astype(x.dtype),
    "assign": lambda x, **o: jd.assign(x[..., 0], **o)[0].astype(x.dtype),
}


def exported_for_any_image(function):
    image = jax.ShapeDtypeStruct(export.symbolic_shape("b, h, w, 4"), jnp.float32)
    return export.export(jax.jit(function))(image)


def assert_works_for_any_image(function):
    x = normal(0, (2, 5, 7, 4))
    assert_close(exported_for_any_image(function).call(x), jax.jit(function)(x), 1e-5)


# Not the variants, whose options `ON_AN_IMAGE` has no place for.
each_op_once = pytest.mark.parametrize(
    "example", [e if name_of(e) != "roi_align" else thorough(e) for e in EXAMPLES], ids=name_of
)


@each_op_once
@pytest.mark.parametrize("implementation", [None, thorough("xla")])
def test_symbolic_sizes(example, implementation):
    assert_works_for_any_image(
        functools.partial(ON_AN_IMAGE[name_of(example)], implementation=implementation)
    )


@pytest.mark.thorough
@each_op_once
def test_gradients_at_symbolic_sizes(example):
    function = ON_AN_IMAGE[name_of(example)]
    assert_works_for_any_image(jax.grad(lambda x: jnp.sin(jax.tree.leaves(function(x))[0]).sum()))


def repeating(padding, x):
    """A window of 9 wraps round the image of 5 x 7 more than once."""
    y = jd.depthwise_conv(x, normal(2, (3, 9, 1, 4)), padding=padding, kernel_dilation=2)
    return jd.deform_aggregate(y, predicted(x, 18), predicted(x, 9), padding=padding)


def labelled(dtype, x):
    labels = jd.upsample_nearest((1000 * x).astype(jnp.int32).astype(dtype), 1)
    return jd.warp(labels, x[..., :2], mode="nearest", fill_value=1).astype(jnp.float32)


@pytest.mark.parametrize(
    "function",
    [
        *(functools.partial(repeating, padding) for padding in ("CIRCULAR", "REFLECT")),
        *(functools.partial(labelled, dtype) for dtype in ("int32", "uint16", "bool")),
        lambda x: jd.warp(x, x[..., :2], fill_value=x.mean((0, 1, 2))),
    ],
    ids=["CIRCULAR", "REFLECT", "int32", "uint16", "bool", "fill"],
)
def test_options_at_symbolic_sizes(function):
    assert_works_for_any_image(function)


def attention(rngs):
    layer = jd.nnx.DeformAttention(4, 4, 2, 1, rngs=rngs)

    def on_an_image(x):
        pixels = x.reshape(x.shape[0], -1, 4)
        return layer(pixels, pixels[:, :, None, :2], pixels, [x.shape[1:3]])

    return on_an_image


def pooling(rngs):
    layer = jd.nnx.DeformRoIPool(4, 2, hidden_features=3, rngs=rngs)
    return lambda x: layer(x, 2 * abs(x[:, 0]).cumsum(-1))


LAYERS = {
    "DeformConv": lambda rngs: jd.nnx.DeformConv(4, 4, (3, 3), 2, rngs=rngs),
    "DCNv3": lambda rngs: jd.nnx.DCNv3(4, 4, strides=2, center_feature_scale=True, rngs=rngs),
    "DCNv4": lambda rngs: jd.nnx.DCNv4(4, 4, padding="VALID", rngs=rngs),
    "DeformAttention": attention,
    "DeformRoIPool": pooling,
    "DepthwiseConv": lambda rngs: jd.nnx.DepthwiseConv(4, (3, 3), rngs=rngs),
    "Normalize": lambda rngs: jd.nnx.Normalize(4, use_scale=True, rngs=rngs),
    "UpsampleNearest": lambda _: jd.nnx.UpsampleNearest(2),
    "BlockExpand": lambda _: jd.nnx.BlockExpand((2, 2), strides=2),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", jd.nnx.__all__)
def test_layers_at_symbolic_sizes(name):
    layer = LAYERS[name](nnx.Rngs(0))
    assert_works_for_any_image(lambda x: layer(x))


@every_op
def test_a_program_for_any_platform_has_no_kernels(example):
    arrays = example.arrays((2,))
    exported = export.export(jax.jit(example.__call__), platforms=["cpu", "cuda", "tpu"])(arrays)
    assert "mosaic_gpu" not in exported.mlir_module()
    assert_close(exported.call(arrays), example(arrays), 1e-5)


def test_the_kernels_are_exported_when_asked_for_at_fixed_sizes():
    function = jax.jit(functools.partial(jd.normalize, implementation="pallas"))
    assert (
        "mosaic_gpu" in export.export(function, platforms=["cuda"])(jnp.ones((2, 8))).mlir_module()
    )
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("b, 8"), jnp.float32)
    with pytest.raises(ValueError, match="need fixed sizes"):
        export.export(function, platforms=["cuda"])(rows)
