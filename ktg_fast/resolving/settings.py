"""A job's settings. What the user leaves out comes from a recipe, and from the data."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from ..data import Augmentation, Data
from ..data.dataset import MAX_SIDE, Size
from ..files import PathLike
from ..graph import Optimization
from ..graph.document_model import AnyCase
from ..models import Blueprint
from .recipes import AUTO_EPOCHS, FOR_SMALL_PICTURES, RECIPES, SMALL, auto_recipe, scaled

OF_THE_MACHINE = frozenset({"device", "verify", "compile", "kernels"})  # these may change between a job's commands
FINE_TUNING = 0.1  # the share of the default lr that a pretrained model gets


class Settings(Optimization):
    recipe: Annotated[Literal["auto", "accv", "eccv"], AnyCase] = "auto"
    epochs: int = Field(AUTO_EPOCHS, ge=1, le=100_000)
    batch_size: int = Field(64, ge=2, le=65_536)
    pretrained_lr: float | None = Field(None, gt=0, le=1e9)
    seed: int = Field(0, ge=0, lt=2**63)
    device: str = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp32"], AnyCase] = "auto"
    deterministic: bool = False
    verify: bool = True
    compile: bool | None = None  # by default, where it will pay
    kernels: Annotated[Literal["auto", "fused", "stock"], AnyCase] = "auto"
    image_size: int | None = Field(None, ge=4, le=MAX_SIDE)
    augment: Annotated[Literal["auto", "shift", "crop", "none"], AnyCase] = "auto"
    flip: bool | None = None
    padding: Annotated[Literal["reflection", "zeros"], AnyCase] = "reflection"
    normalize: Annotated[bool | Literal["auto"], AnyCase] = False

    @property
    def augmentation(self) -> Augmentation:
        assert self.augment != "auto", "resolve the settings first"
        return Augmentation(self.augment, bool(self.flip), self.padding)

    @property
    def asked(self) -> dict[str, Any]:
        return {key: value for key, value in self.to_dict().items() if key not in OF_THE_MACHINE}

    def having(self, **values: Any) -> "Settings":
        return Settings.from_dict(self.to_dict() | values)

    def size_for(self, data: Data, blueprints: list[Blueprint]) -> Size:
        """The size that the nodes see."""
        side = self.image_size or max((b.design_size for b in blueprints if b.needs_size), default=None)
        if side is None and data.photographs and min(data.size) > SMALL:
            side = min(min(data.size), max(b.design_size for b in blueprints))
        return (side, side) if side else data.size

    def with_augmentation(self, data: Data, size: Size) -> "Settings":
        augment = self.augment if self.augment != "auto" else "shift" if min(*size, *data.size) <= SMALL else "crop"
        return self.having(augment=augment, flip=data.flip and augment != "none" if self.flip is None else self.flip)

    def with_recipe(self, images: int, small: bool, depth: float = math.inf) -> "Settings":
        """For this many training images, with every value filled in."""
        given = {key: value for key, value in self.to_dict().items() if value is not None}
        if self.recipe == "auto":
            paper, recipe = RECIPES["accv"], auto_recipe(images, self.epochs, given.get("batch_size"), depth)
            lr = recipe.pop("lr")
            if self.optimizer == "sgd" and self.lr is None:
                recipe |= {"lr": lr, "pretrained_lr": float(f"{lr * FINE_TUNING:.2g}")}
            recipe |= {"schedule": "step"} if self.implies_steps else {}
        else:
            paper = RECIPES[self.recipe]
            recipe = paper | (FOR_SMALL_PICTURES.get(self.recipe, {}) if small else {})
        values = self.in_full() | recipe | given
        milestones, epochs = given.get("milestones", paper["milestones"]), values["epochs"]
        values["milestones"] = scaled(milestones, epochs if "milestones" in given else paper["epochs"], epochs)
        return Settings.from_dict(values)

    def continuing(self, job: Mapping[str, Any]) -> "Settings | None":
        """The settings that a stored job began with, if these ask for nothing else. Defaults may have changed since."""
        began = {key: value for key, value in job["identity"].get("settings", {}).items() if key != "shape"}
        asked, before = self.asked, job["asked"]
        same = all(value in (began.get(key), before.get(key, began.get(key))) for key, value in asked.items())
        return self.having(**began) if began and same and before.keys() <= asked.keys() else None


SettingsLike = Settings | Mapping[str, Any] | PathLike | None


def settings_from(settings: SettingsLike, overrides: Mapping[str, Any]) -> Settings:
    """Settings from an object, a mapping or a file, with `overrides` on top.

    Milestones, and `auto`'s warm-up, that were written for one number of epochs scale when `overrides` changes that.
    """
    base = Settings.load(settings) if isinstance(settings, str | os.PathLike) else Settings.from_dict(settings)
    chosen = base.having(**overrides)
    if base.milestones and "epochs" in base.model_fields_set and "milestones" not in overrides:
        chosen = chosen.having(milestones=[-(-epoch * chosen.epochs // base.epochs) for epoch in base.milestones])
    if base.recipe == "auto" and {"recipe", "epochs", "warmup"} <= base.model_fields_set and "warmup" not in overrides:
        chosen = chosen.having(warmup=base.warmup * (chosen.epochs / base.epochs))
    if base.pretrained_lr and ("lr" in overrides or chosen.optimizer != base.optimizer):  # as `auto` stores its rates
        chosen = chosen.having(**{key: overrides.get(key) for key in ("lr", "pretrained_lr")})
    return chosen
