"""Shapes and options of a deformable convolution, and random inputs for them."""

import dataclasses
import functools
import math

from hypothesis import strategies as st

import jaxdeform as jd
from jaxdeform._runtime.op import Spec
from tests.support import reference
from tests.support.harness import LIMITS, f16, f32, normal

TF32 = {"precision": "default"}  # for a `Conv`, since the tests' own default is "highest"


@dataclasses.dataclass
class Conv:
    x: tuple
    size: tuple
    features: int = 4
    strides: tuple = ()
    padding: tuple = ()
    dilation: tuple = ()
    groups: int = 1
    offset_groups: int = 1
    border: str = "zeros"
    mask: bool = True
    bias: bool = False
    dtype: str = f32
    offset_dtype: str = ""
    sigma: float = 2.0
    precision: str | None = None

    def __post_init__(self):
        self.strides = self.strides or (1,) * len(self.size)
        self.dilation = self.dilation or (1,) * len(self.size)
        self.padding = self.padding or tuple((k // 2, (k - 1) // 2) for k in self.size)

    @property
    def out(self):
        axes = zip(self.x[1:-1], self.padding, self.size, self.dilation, self.strides, strict=True)
        return tuple((n + sum(p) - (k - 1) * d - 1) // s + 1 for n, p, k, d, s in axes)

    @property
    def options(self):
        return {"strides": self.strides, "padding": self.padding, "kernel_dilation": self.dilation}

    def function(self, implementation):
        options = {**self.options, "border": self.border, "implementation": implementation}
        return functools.partial(jd.deform_conv, **options, precision=self.precision)

    @property
    def geometry(self):
        return {"strides": self.strides, "padding": self.padding, "dilation": self.dilation}

    @property
    def limit(self):
        """For `check`. tf32 has as many digits as float16."""
        return LIMITS[f16] if self.precision == "default" else None

    def oracle(self, function=reference.conv, **more):
        return functools.partial(function, **self.geometry, border=self.border, **more)

    def types(self):
        places, samples = (self.x[0], *self.out), self.offset_groups * math.prod(self.size)
        shapes = {
            "x": self.x,
            "offset": (*places, samples * len(self.size)),
            "kernel": (*self.size, self.x[-1] // self.groups, self.features),
            "mask": self.mask and (*places, samples),
            "bias": self.bias and (self.features,),
        }
        dtypes = {"offset": self.offset_dtype or self.dtype}
        return {n: Spec(s, dtypes.get(n, self.dtype)) for n, s in shapes.items() if s}

    def arrays(self):
        types, seeds = self.types(), ["x", "offset", "kernel", "mask", "bias"]
        scales = {"offset": self.sigma, "kernel": math.prod(types["kernel"].shape[:-1]) ** -0.5}
        return {
            name: normal(seeds.index(name), t.shape, t.dtype, scales.get(name, 1.0))
            for name, t in types.items()
        }


@st.composite
def windows(draw, largest_image=6):
    """(image, size, strides, padding, dilation), with a window that fits the padded image."""
    axes = []
    rank = draw(st.sampled_from([2, 1, 3]))
    for _ in range(rank):
        image = draw(st.integers(1, largest_image if rank < 3 else 3))
        size, stride, dilation = (draw(st.integers(1, 3)) for _ in range(3))
        low = draw(st.integers(0, 2))
        high = max(draw(st.integers(0, 2)), (size - 1) * dilation + 1 - image - low)
        axes.append((image, size, stride, (low, high), dilation))
    return tuple(zip(*axes, strict=True))


@st.composite
def convs(draw):
    image, size, strides, padding, dilation = draw(windows())
    groups, offset_groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    channels = math.lcm(groups, offset_groups) * draw(st.integers(1, 10))
    return Conv(
        (draw(st.integers(1, 3)), *image, channels),
        size,
        groups * draw(st.integers(1, 3)),
        strides,
        padding,
        dilation,
        groups,
        offset_groups,
        border=draw(st.sampled_from(["zeros", "mmcv", "caffe"])),
        mask=draw(st.booleans()),
        sigma=draw(st.sampled_from([1.0, 0.0, 4.0])),
    )
