"""A layer's parameter tree, for code that fills it and has no input to call the layer with."""

from typing import Any

from flax.typing import Initializer

from jaxdeform._layers.predictor import Predictor
from jaxdeform._shapes.indexing import Shape


def parameter_shapes(layer: Any, *channels: int) -> dict[str, Any]:
    """The shapes that `init` would give, for the channel counts that `layer._setup` takes."""
    builder = _ShapeBuilder()
    layer._setup(builder, *channels)
    return builder.tree


class _ShapeBuilder:
    def __init__(self) -> None:
        self.tree: dict[str, Any] = {}

    def param(self, name: str, init: Initializer, shape: Shape) -> None:
        self.tree[name] = shape

    def dense(self, name: str, inputs: int, outputs: int, **options: Any) -> None:
        self.conv(name, inputs, outputs, (), **options)

    def conv(self, name: str, inputs: int, outputs: int, size: Shape, **options: Any) -> None:
        self.tree[name] = {"kernel": (*size, inputs, outputs)}
        if options.get("use_bias", True):
            self.tree[name]["bias"] = (outputs,)

    def depthwise_conv(self, name: str, channels: int, size: Shape, padding: str) -> None:
        self.conv(name, 1, channels, size)

    def layer_norm(self, name: str, channels: int, epsilon: float) -> None:
        self.tree[name] = {"scale": (channels,), "bias": (channels,)}

    def predictor(self, name: str, widths: Shape, **inits: Initializer) -> None:
        self.tree[name] = parameter_shapes(Predictor(widths, None, float, None, **inits))

    def absent(self, name: str) -> None:
        self.tree.pop(name, None)
