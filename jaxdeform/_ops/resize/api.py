"""`resize`: its documentation, and the checks of its arguments."""

import operator
import warnings
from collections.abc import Sequence
from typing import Literal, get_args

from jax import Array
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxdeform._ops.resize.op import Resize
from jaxdeform._ops.resize.taps import Scaling
from jaxdeform._runtime.call import call
from jaxdeform._runtime.op import Implementation, check_implementation
from jaxdeform._sampling.interpolation import CUBIC, LINEAR, NEAREST, Cubic
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import as_array, is_int, plain
from jaxdeform._shapes.indexing import Shape
from jaxdeform._shapes.window import image_size

Mode = Literal["linear", "cubic", "nearest"]
_MODES = {"linear": LINEAR, "cubic": CUBIC, "nearest": NEAREST}
_ANTIALIASED = _MODES | {"cubic": Cubic(-0.5)}  # torch then takes Pillow's cubic
_LONGEST_AXIS = 2**24  # the program holds each axis's taps as constants


def resize(
    x: ArrayLike,
    size: Sequence[int],
    *,
    mode: Mode = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Scales a signal, an image or a volume to a size, as torch's `interpolate` does.

    Args:
      x: `(..., *image, C)`. For "nearest" it may have any dtype.
      size: the result's 1, 2 or 3 spatial axes, with no batch or channels.
      mode: "linear", "cubic", or "nearest", which is `upsample_nearest`'s rule.
      align_corners: whether the outer pixels' centres stay in place, or their outer edges.
      antialias: whether an axis that shrinks averages over all the pixels that an output covers.
      implementation: as in `deform_conv`. For "nearest", None means XLA, which fuses it with its
        neighbours.

    Returns:
      `(..., *size, C)`, in the dtype of `x`.

    Example:
      >>> x = jnp.array([[0.0], [6.0]])
      >>> jd.resize(x, (4,)).ravel().tolist()
      [0.0, 1.5, 4.5, 6.0]
      >>> jd.resize(x, (4,), align_corners=True).ravel().tolist()
      [0.0, 2.0, 4.0, 6.0]
    """
    checks.one_of("mode", mode, get_args(Mode))
    check_implementation(implementation)
    flags = checks.flag("align_corners", align_corners), checks.flag("antialias", antialias)
    if mode == "nearest" and any(flags):
        raise ValueError('mode="nearest" takes neither align_corners nor antialias.')
    x = as_array(x) if mode == "nearest" else checks.floating("x", x)
    if isinstance(given := plain(size), tuple) and len(given) == x.ndim:
        raise ValueError(
            f"size must have only the spatial axes of x {x.shape}, with no batch or channels, but "
            f"it is {given}. An image with no channel axis needs one: x[..., None]."
        )
    size = image_size("size", size)
    batch, image, channels = checks.image(x, len(size))
    if any(is_symbolic_dim(n) or n > _LONGEST_AXIS for n in (*image, *size)):
        raise ValueError(
            f"resize needs spatial axes of fixed sizes, up to {_LONGEST_AXIS:,}, but it is to take "
            f"{image} to {size}."
        )
    checks.addressable("The output", (*batch, *size, channels))
    if _looks_channels_first((*image, channels), size):
        warnings.warn(
            f"resize reads x {x.shape} as an image of {image}.{checks.channels_first(True)}",
            stacklevel=2,
        )
    interpolation = (_ANTIALIASED if flags[1] else _MODES)[mode]
    pairs = zip(image, size, strict=True)
    op = Resize(tuple(Scaling(*pair, interpolation, *flags) for pair in pairs))
    default: Implementation = "xla" if mode == "nearest" else None
    return call(op, implementation or default, len(batch), x)[0]


def _looks_channels_first(x: Shape, size: Shape) -> bool:
    """Whether it would change every axis and distort the image, and that reading would not."""

    def distortion(image: Shape) -> float:
        scales = [new / old for new, old in zip(size, image, strict=True)]
        return max(scales) / min(scales)

    if not all(is_int(n) and n > 4 for n in x[1:]) or any(map(operator.eq, x, size)):
        return False
    return distortion(x[:-1]) > 3 * distortion(x[1:])
