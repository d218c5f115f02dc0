"""A model's sizes."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are those of RT-DETRv2 with a ResNet-18."""

    labels: tuple[str, ...]
    size: int = 640  # images are stretched to a square with this side

    stem: int = 64
    stage_widths: tuple[int, ...] = (64, 128, 256, 512)
    stage_depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    frozen_norms: bool = True  # in the backbone

    encoder_width: int = 256
    encoder_hidden: int = 1024
    encoder_heads: int = 8
    fusion_expansion: float = 0.5
    fusion_depth: int = 3

    width: int = 256
    hidden: int = 1024
    heads: int = 8
    layers: int = 3
    points: int = 4
    method: Literal["default", "discrete"] = "default"
    queries: int = 300
    denoising: int = 100  # pairs of noised boxes for each image, in training

    def __post_init__(self) -> None:
        if self.size % 32:
            raise ValueError(f"The size must be a multiple of 32, but it is {self.size}.")
        pixels = sum((self.size // stride) ** 2 for stride in (8, 16, 32))
        if self.queries > pixels:
            raise ValueError(f"Size {self.size} has room for {pixels} queries, not {self.queries}.")


def small(labels: tuple[str, ...]) -> Config:
    """A model that a CPU trains from scratch in minutes."""
    return Config(
        labels,
        size=64,
        stem=16,
        stage_widths=(16, 32, 48, 64),
        stage_depths=(1, 1, 1, 1),
        frozen_norms=False,
        encoder_width=32,
        encoder_hidden=64,
        encoder_heads=2,
        fusion_expansion=1.0,
        fusion_depth=1,
        width=64,
        hidden=128,
        heads=4,
        layers=2,
        points=2,
        queries=20,
        denoising=5,
    )


# Settings that transformers can vary, and this model cannot. These are its defaults.
_FIXED = {
    "model_type": "rt_detr_v2",
    "activation_function": "silu",
    "batch_norm_eps": 1e-5,
    "decoder_activation_function": "relu",
    "decoder_n_levels": 3,
    "decoder_offset_scale": 0.5,
    "downsample_in_bottleneck": False,
    "downsample_in_first_stage": False,
    "encode_proj_layers": [2],
    "encoder_activation_function": "gelu",
    "encoder_layers": 1,
    "eval_size": None,
    "hidden_act": "relu",
    "layer_norm_eps": 1e-5,
    "learn_initial_query": False,
    "normalize_before": False,
    "num_feature_levels": 3,
    "positional_encoding_temperature": 10000,
}
# A file may leave out those sizes of its backbone that are the default's.
_RESNET_50: dict[str, Any] = {
    "depths": (3, 4, 6, 3),
    "embedding_size": 64,
    "hidden_sizes": (256, 512, 1024, 2048),
    "layer_type": "bottleneck",
}


def from_transformers(theirs: dict[str, Any]) -> Config:
    """From the contents of a `config.json`."""
    theirs = _RESNET_50 | (theirs.get("backbone_config") or {}) | theirs
    for name, value in _FIXED.items():
        if theirs.get(name, value) != value:
            raise ValueError(f"config.json has {name}={theirs[name]!r}, but only {value!r} works.")
    names = theirs["id2label"]
    return Config(
        labels=tuple(names.get(str(i), f"class {i}") for i in range(len(names))),
        stem=theirs["embedding_size"],
        stage_widths=tuple(theirs["hidden_sizes"]),
        stage_depths=tuple(theirs["depths"]),
        bottleneck=theirs["layer_type"] == "bottleneck",
        frozen_norms=theirs["freeze_backbone_batch_norms"],
        encoder_width=theirs["encoder_hidden_dim"],
        encoder_hidden=theirs["encoder_ffn_dim"],
        encoder_heads=theirs["encoder_attention_heads"],
        fusion_expansion=theirs["hidden_expansion"],
        width=theirs["d_model"],
        hidden=theirs["decoder_ffn_dim"],
        heads=theirs["decoder_attention_heads"],
        layers=theirs["decoder_layers"],
        points=theirs["decoder_n_points"],
        method=theirs["decoder_method"],
        queries=theirs["num_queries"],
        denoising=theirs["num_denoising"],
    )
