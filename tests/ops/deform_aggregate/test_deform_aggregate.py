import dataclasses
import functools
import math

import hypothesis
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxdeform as jd
from tests.support import reference
from tests.support.geometry import Conv, windows
from tests.support.harness import (
    ON_GPU,
    bf16,
    cases,
    check,
    check_large,
    f16,
    f32,
    needs_gpu,
    normal,
    with_gradients,
    xla_oracle,
)
from tests.support.routes import (
    IN_PARTS,
    SUMS,
    on,
    to_image,
)


@dataclasses.dataclass
class Aggregate(Conv):
    scale: float = 1.0
    remove_center: bool = False

    def function(self, implementation, **more):
        more |= {"offset_scale": self.scale, "remove_center": self.remove_center}
        more |= {"kernel_size": self.size, "border": self.border, "implementation": implementation}
        return functools.partial(jd.deform_aggregate, **self.options, **more)

    def oracle(self):
        more = {"size": self.size, "scale": self.scale, "remove_center": self.remove_center}
        return super().oracle(reference.aggregate, **more)

    def arrays(self):
        samples = self.groups * (math.prod(self.size) - self.remove_center)
        offset = (self.x[0], *self.out, samples * len(self.size))
        return {
            "x": normal(0, self.x, self.dtype),
            "offset": normal(1, offset, self.offset_dtype or self.dtype, self.sigma),
            "weights": normal(2, (*offset[:-1], samples), self.dtype),
        }


SMALL = {
    "dcnv4": Aggregate((2, 5, 6, 64), (3, 3), groups=2, dtype=bf16, border="mmcv"),
    "scaled": Aggregate((1, 6, 5, 15), (3, 3), groups=5, scale=1.7, remove_center=True),
    "deep": Aggregate(
        (1, 4, 3, 112), (2, 3), strides=(2, 1), dilation=(1, 2), scale=0.5, dtype=f16
    ),
    "3-d": Aggregate((1, 3, 2, 3, 14), (1, 3, 2), groups=7, dtype=bf16, offset_dtype=f32),
}

LARGE = {
    "dcnv4": Aggregate((5, 25, 42, 128), (3, 3), groups=4, dtype=bf16),
    "80-groups": Aggregate((2, 13, 21, 1280), (5, 5), groups=80, dtype=f16, remove_center=True),
    "deep": Aggregate((2, 51, 83, 200), (3, 3), strides=(2, 2), scale=2.0),
}


@cases(SMALL)
def test_matches_the_loop(case, implementation):
    route = on(implementation, SUMS | to_image(case.function(None), case.arrays()))
    check(case.function(implementation), case.oracle(), case.arrays(), route=route)


@hypothesis.settings(max_examples=6 if ON_GPU else 2)
@hypothesis.given(window=windows(), groups=st.integers(1, 3), depth=st.integers(1, 20))
def test_any_geometry_is_deform_conv_with_a_kernel_of_ones(window, groups, depth, implementation):
    image, size, *geometry = window
    case = Aggregate((2, *image, groups * depth), size, 0, *geometry, groups=groups)

    def conv(x, offset, weights, implementation):
        ones = jnp.ones((*size, 1, x.shape[-1]), x.dtype)
        return Conv.function(case, implementation)(x, offset, ones, mask=weights)

    check(case.function(implementation), xla_oracle(conv), case.arrays())


def test_a_window_as_large_as_the_image_with_80_groups(implementation):
    arrays = {"x": jnp.ones((5, 5, 1280 if implementation == "xla" or ON_GPU else 80))}
    offset, weights = jnp.zeros((5, 5, 80 * 50)), jnp.ones((5, 5, 80 * 25))
    options = {"kernel_size": (5, 5), "implementation": implementation}
    function = functools.partial(jd.deform_aggregate, offset=offset, weights=weights, **options)
    y, gradients = with_gradients(function)(arrays, arrays["x"])
    counts = np.outer([3, 4, 5, 4, 3], [3, 4, 5, 4, 3])[..., None]
    assert_array_equal([y, gradients["x"]], [np.broadcast_to(counts, y.shape)] * 2)


@needs_gpu
@cases(LARGE)
def test_large_shapes_match_float64_and_repeat_exactly(case, kernels):
    route = IN_PARTS
    check_large(case.function(None), case.arrays(), kernels, SUMS | route)
