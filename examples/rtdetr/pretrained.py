"""Loads a checkpoint in transformers' format. It needs neither transformers nor torch."""

import json
from pathlib import Path

import huggingface_hub
import safetensors.numpy
from flax import nnx

import jaxdeform as jd

from .config import from_transformers
from .model import RTDetr

RENAME = {
    "^model": "",
    "^model.backbone.model.embedder.embedder": "backbone.stem",
    "^model.backbone.model.encoder": "backbone",
    "^model.encoder.encoder.0.layers.0": "encoder.attention",
    "^model.enc_output": "proposals.embed",
    "^model.enc_score_head": "proposals.class_head",
    "^model.enc_bbox_head": "proposals.box_head",
    "^model.denoising_class_embed": "label_embed",
    **{
        f"^model.{theirs}.{level}.{number}": f"{ours}.{level}.{part}"
        for theirs, ours in [
            ("encoder_input_proj", "encoder.inputs"),
            ("decoder_input_proj", "to_memory"),
        ]
        for level in range(3)
        for number, part in enumerate(["conv", "norm"])
    },
    **{f"stages.{stage}.layers": f"stages.{stage}" for stage in range(4)},
    "class_embed": "class_heads",
    "bbox_embed": "box_heads",
    "convolution": "conv",
    "normalization": "norm",
    "shortcut.1": "shortcut",
    "num_batches_tracked": None,
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
}


def from_folder(folder: Path) -> RTDetr:
    config = from_transformers(json.loads((folder / "config.json").read_text(encoding="utf-8")))
    model = nnx.eval_shape(lambda: RTDetr(config, nnx.Rngs(0)))
    jd.convert.load(model, safetensors.numpy.load_file(folder / "model.safetensors"), rename=RENAME)
    return model


def from_hub(name: str) -> RTDetr:
    files = ["config.json", "model.safetensors"]
    return from_folder(Path(huggingface_hub.snapshot_download(name, allow_patterns=files)))
