"""What each PyTorch code base calls its parameters, and how it orders them.

To add one, write a `Source` and list it here. `from_torch` and `load` both work from this table.
"""

from typing import Literal

from jaxdeform.convert._sources import attention, blocks, convolutions, pooling
from jaxdeform.convert._sources.base import Source

SourceName = Literal[
    "mmcv", "dcnv2", "birefnet", "detectron2", "torchvision", "dcnv3", "dcnv4", "transformers"
]

# Each has one source for each kind of layer. `from_torch` takes the first, unless it finds a mark.
SOURCES: dict[str, list[Source]] = {
    "mmcv": [convolutions.Packed("conv_offset."), pooling.Pooling()],
    "dcnv2": [convolutions.CenterNet("conv_offset_mask.")],
    "birefnet": [convolutions.BiRefNet()],
    "detectron2": [convolutions.Detectron2()],
    "torchvision": [convolutions.Torchvision()],
    "dcnv3": [blocks.DCNv3()],
    "dcnv4": [blocks.DCNv4()],
    "transformers": [attention.Transformers()],
}
