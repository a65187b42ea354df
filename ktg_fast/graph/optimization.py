"""How a node's weights are updated. A run sets these for all nodes, and a node's `training` overrides them."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .document_model import AnyCase, DocumentModel, Frozen, FrozenDict, Listed

_ADAM_LR = 1e-3  # also suits AdamW, NAdam and RMSprop
_LRS = {
    "sgd": 0.1,
    "asgd": 0.3,
    "adadelta": 1.0,
    "adafactor": 0.03,
    "adagrad": 0.03,
    "adamax": 0.01,
    "muon": 0.02,
    "radam": 0.01,
    "rprop": 0.01,
}


class Optimization(DocumentModel):
    optimizer: Annotated[str, AnyCase, AfterValidator(lambda name: name.removeprefix("torch.optim."))] = "sgd"
    optimizer_options: Annotated[dict[str, bool | float | tuple[float, ...]], Frozen] = FrozenDict()
    lr: float | None = Field(None, gt=0, le=1e9)
    momentum: float = Field(0.9, ge=0, lt=1)
    nesterov: bool = True
    weight_decay: float = Field(5e-4, ge=0, le=1e3)
    schedule: Annotated[Literal["step", "cosine", "polynomial", "inverse", "constant"], AnyCase] = "step"
    milestones: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Listed] | None = None
    gamma: float = Field(0.1, gt=0, le=1)
    power: float = Field(1.0, gt=0, le=100)
    warmup: float = Field(0.0, ge=0)
    label_smoothing: float = Field(0.0, ge=0, lt=1)

    @property
    def base_lr(self) -> float:
        return self.lr or _LRS.get(self.optimizer, _ADAM_LR)

    @property
    def implies_steps(self) -> bool:
        """Whether it names no schedule, but sets what a step schedule reads."""
        return "schedule" not in self.model_fields_set and (bool(self.milestones) or "gamma" in self.model_fields_set)

    def lr_at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        """The learning rate of a step, counted from 0."""
        done = step / (steps_per_epoch * epochs)
        match self.schedule:
            case "step":
                epoch = step // steps_per_epoch + 1
                factor = self.gamma ** sum(epoch >= milestone for milestone in self.milestones or ())
            case "cosine":
                factor = (1 + math.cos(math.pi * done)) / 2
            case "polynomial":
                factor = (1 - done) ** self.power
            case "inverse":
                factor = (1 + (1 / self.gamma - 1) * done) ** -self.power
            case "constant":
                factor = 1.0
        warms = self.warmup and self.optimizer != "rprop"  # Rprop reads the rate once, as its first step size
        warmed = min(1.0, (step + 1) / (self.warmup * steps_per_epoch)) if warms else 1.0
        return self.base_lr * factor * warmed

    def overridden_by(self, own: "Optimization") -> "Optimization":
        """These options with those that `own` sets. A rate does not carry over to another optimizer."""
        values = {name: getattr(self, name) for name in Optimization.model_fields}
        if "optimizer" in own.model_fields_set and own.optimizer != self.optimizer:
            values |= {"lr": None, "optimizer_options": FrozenDict()}
        return Optimization.model_construct(**values | {name: getattr(own, name) for name in own.model_fields_set})
