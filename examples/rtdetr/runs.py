"""A training run's Orbax checkpoints, each with the configuration, the model and the optimiser."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from flax import nnx

from .config import Config
from .model import RTDetr


class Run:
    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, create=False, enable_async_checkpointing=False
        )
        self.folder, self.manager = folder, ocp.CheckpointManager(folder.resolve(), options=options)

    @property
    def step(self) -> int:
        """How many steps the last checkpoint has taken, or 0 if there is none."""
        return self.manager.latest_step() or 0

    def save(
        self, step: int, model: RTDetr, optimizer: nnx.Optimizer, origin: str, data: int
    ) -> None:
        """`origin` names the weights that the run began with, and `data` is a checksum."""
        notes = {"config": dataclasses.asdict(model.config), "origin": origin, "data": data}
        items = ocp.args.Composite(
            notes=ocp.args.JsonSave(notes),
            model=ocp.args.StandardSave(nnx.state(model)),
            optimizer=ocp.args.StandardSave(nnx.state(optimizer)),
        )
        self.manager.save(step, args=items)

    def notes(self) -> dict[str, Any]:
        if not self.step:
            raise ValueError(f"{self.folder} holds no checkpoint of a training run.")
        item = ocp.args.Composite(notes=ocp.args.JsonRestore())
        return self.manager.restore(self.step, args=item)["notes"]

    def model(self) -> RTDetr:
        fields = self.notes()["config"]
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        model = nnx.eval_shape(lambda: RTDetr(Config(**fields), nnx.Rngs(0)))
        self.fill("model", model)
        return model

    def fill(self, name: str, target: RTDetr | nnx.Optimizer) -> None:
        """Restores to this machine's first device, whichever device the run was on."""
        here = jax.device_put(0, jax.devices()[0]).sharding
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), nnx.state(target)
        )
        item = ocp.args.Composite(**{name: ocp.args.StandardRestore(shapes)})
        nnx.update(target, self.manager.restore(self.step, args=item)[name])
