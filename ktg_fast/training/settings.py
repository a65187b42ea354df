"""A job's settings. What the user leaves out comes from one of the papers' recipes, and from the data."""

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
from .recipes import FOR_SMALL_PICTURES, RECIPES, SMALL, scaled

OF_THE_MACHINE = frozenset({"device", "verify", "compile"})  # these may change from one command of a job to the next


class Settings(Optimization):
    recipe: Annotated[Literal["accv", "eccv"], AnyCase] = "accv"
    epochs: int = Field(200, ge=1, le=100_000)
    batch_size: int = Field(64, ge=2, le=65_536)
    seed: int = Field(0, ge=0, lt=2**63)
    device: str = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp32"], AnyCase] = "auto"
    deterministic: bool = False
    verify: bool = True
    compile: bool | None = None  # by default, where it will pay
    image_size: int | None = Field(None, ge=4, le=MAX_SIDE)
    augment: Annotated[Literal["auto", "shift", "crop", "none"], AnyCase] = "auto"
    flip: bool | None = None
    padding: Annotated[Literal["reflection", "zeros"], AnyCase] = "reflection"
    normalize: bool = False

    @property
    def augmentation(self) -> Augmentation:
        assert self.augment != "auto", "resolve the settings first"
        return Augmentation(self.augment, bool(self.flip), self.padding)

    def size_for(self, data: Data, blueprints: list[Blueprint]) -> Size:
        """The size that the nodes see."""
        side = self.image_size or max((b.design_size for b in blueprints if b.needs_size), default=None)
        if side is None and data.photographs and min(data.size) > SMALL:
            side = min(min(data.size), max(b.design_size for b in blueprints))
        return (side, side) if side else data.size

    def resolved(self, data: Data, size: Size) -> "Settings":
        """With the recipe's values filled in, and its schedule scaled to `epochs`."""
        small = min(*size, *data.size) <= SMALL
        given, recipe = self.to_dict(), RECIPES[self.recipe]
        values = self.in_full() | recipe | (FOR_SMALL_PICTURES.get(self.recipe, {}) if small else {}) | given
        if given.get("milestones") is None:
            values["milestones"] = scaled(recipe["milestones"], recipe["epochs"], values["epochs"])
        if self.augment == "auto":
            values["augment"] = "shift" if small else "crop"
        if self.flip is None:
            values["flip"] = data.flip and self.augment != "none"
        return Settings.from_dict(values)


SettingsLike = Settings | Mapping[str, Any] | PathLike | None


def settings_from(settings: SettingsLike, overrides: Mapping[str, Any]) -> Settings:
    """Settings from an object, a mapping or a file, with `overrides` on top.

    Milestones that were written for one number of epochs scale when `overrides` changes that.
    """
    base = Settings.load(settings) if isinstance(settings, str | os.PathLike) else Settings.from_dict(settings)
    values = base.to_dict() | dict(overrides)
    if base.milestones and "epochs" in base.model_fields_set and "milestones" not in overrides:
        values["milestones"] = scaled(list(base.milestones), base.epochs, Settings.from_dict(values).epochs)
    return Settings.from_dict(values)
