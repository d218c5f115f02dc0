"""Bad input is refused while tracing, with a message that names the cause."""

import re

import numpy as np
import pytest

import jaxdeform as jd


def z(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def refused(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        function(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"offset": z(2, 8, 9, 20)},
            "offset has 20 channels, but a 3x3 kernel needs a multiple of 18",
        ),
        ({"offset": z(2, 8, 9, 0)}, "offset has 0 channels"),
        ({"offset": z(2, 8, 9, 72)}, "offset holds 4 groups, which do not divide x's 6 channels"),
        ({"offset": z(1, 8, 9, 18)}, "offset must have shape (2, 8, 9) and then channels"),
        ({"offset": z(2, 18, 8, 9)}, "Is it channels-first?"),
        ({"offset": z(2, 8, 9, 18, dtype=int)}, "offset must be a floating-point array"),
        ({"x": z(2, 6, 8, 9), "offset": z(2, 18, 8, 9)}, "Is it channels-first?"),
        ({"x": z(8, 6)}, "x must end in 2 spatial axes and a channel axis"),
        ({"x": z(2, 0, 9, 6)}, "none of them empty"),
        ({"x": z(2, 8, 9, 6, dtype="uint8")}, "its dtype is uint8"),
        ({"kernel": z(3, 3, 4, 4)}, "That must divide x's 6 channels"),
        ({"kernel": z(3, 3, 2, 4)}, "must divide its 4 features"),
        ({"kernel": z(6, 4)}, "kernel must be (*window, input channels, features)"),
        ({"mask": z(2, 8, 9, 18)}, "mask must have shape (2, 8, 9, 9)"),
        ({"bias": z(6)}, "bias must have shape (4,)"),
        ({"strides": 2}, "offset must have shape (2, 4, 5)"),
        ({"strides": 0}, "strides must be a positive int for each of 2 spatial axes"),
        ({"strides": 1.5}, "strides must be a positive int"),
        ({"kernel_dilation": (1, 1, 1)}, "kernel_dilation must be a positive int for each of 2"),
        ({"padding": "CAUSAL"}, "padding must be"),
        ({"padding": "ab"}, "padding must be"),
        ({"padding": [(1, 1)]}, "padding must be"),
        ({"padding": None}, "padding must be"),
        ({"padding": "VALID", "kernel_dilation": 4}, "The window spans (9, 9) pixels"),
        ({"border": "reflect"}, "border must be one of 'zeros', 'mmcv', 'caffe', not 'reflect'"),
        ({"implementation": "cuda"}, "implementation must be one of None, 'pallas', 'xla'"),
    ],
)
def test_deform_conv(change, message):
    good = {"x": z(2, 8, 9, 6), "offset": z(2, 8, 9, 18), "kernel": z(3, 3, 6, 4)}
    refused(jd.deform_conv, good | change, message)


@pytest.mark.parametrize(
    ("size", "message"),
    [(3, "Write (3, 3) for 2-D"), ((), "1, 2 or 3 sizes"), ((3, 0), "must be a positive int")],
)
def test_deform_im2col(size, message):
    refused(
        jd.deform_im2col, {"x": z(8, 9, 6), "offset": z(8, 9, 18), "kernel_size": size}, message
    )
