"""From a model's name to its blueprint."""

import importlib.util
import re
from functools import partial

import torch
from torch import nn

from ..errors import InputError, imported, unknown
from .abn import AttentionBranchNetwork
from .blueprint import Blueprint, Factory
from .cifar import ResNet, WideResNet
from .libraries import timm_blueprint, torchvision_blueprint, torchvision_names

MODELS: dict[str, Blueprint] = {}
MAX_WIDE = 202, 32  # depth and width


def register_model(name: str, factory: Factory, *, image_size: int = 224) -> None:
    """Add a model. `factory` may take num_classes, in_channels and image_size; photographs get `image_size`."""
    MODELS[name] = Blueprint(name, factory, image_size, custom=True)


def _built_in(name: str, factory: Factory, image_size: int = 224) -> None:
    MODELS[name] = Blueprint(name, factory, image_size)


for _depth in (8, 14, 20, 32, 44, 56, 110):
    _built_in(f"resnet{_depth}", partial(ResNet, _depth), image_size=32)
    _built_in(f"abn_resnet{_depth}", partial(AttentionBranchNetwork, [(_depth - 2) // 6] * 3), image_size=32)
_built_in("abn_resnet18", partial(AttentionBranchNetwork, [2, 2, 2, 2]))
_built_in("abn_resnet34", partial(AttentionBranchNetwork, [3, 4, 6, 3]))


def blueprint_for(name: str, pretrained: bool | None = None, *, allow_code: bool = False) -> Blueprint:
    plain = re.sub(r"(?<=[a-z])[-_](?=\d+(?:[-_]\d+)?$)", "", name.lower()).replace("-", "_")  # WRN-28-2, ResNet-32
    if name in MODELS or plain in MODELS:
        blueprint = MODELS[name if name in MODELS else plain]
    elif wide := re.fullmatch(r"wrn(\d{1,9})_(\d{1,9})", plain):
        depth, width = map(int, wide.groups())
        if depth % 6 != 4 or not (10 <= depth <= MAX_WIDE[0] and 1 <= width <= MAX_WIDE[1]):
            raise InputError(
                f'model "{name}": the depth is 6n + 4, from 10 to {MAX_WIDE[0]}, and the width 1 to {MAX_WIDE[1]}'
            )
        blueprint = Blueprint(plain, partial(WideResNet, depth, width), 32)
    elif ":" in name:
        blueprint = Blueprint(name, imported("model", name, allow_code), custom=True)
    else:
        return _from_library(name, plain, pretrained)
    if pretrained:
        raise InputError(f'model "{name}": has no pretrained weights; remove `pretrained`, or give `weights`')
    return blueprint


def _from_library(name: str, plain: str, pretrained: bool | None) -> Blueprint:
    if name.startswith("timm/") or "." in name:
        return timm_blueprint(name.removeprefix("timm/"), pretrained)
    known = torchvision_names()
    for spelling in (name.lower(), plain):
        if spelling in known:
            return torchvision_blueprint(spelling, bool(pretrained))
    if importlib.util.find_spec("timm") and importlib.import_module("timm").is_model(name):
        return timm_blueprint(name, pretrained)
    raise InputError(unknown("model", name, [*MODELS, "wrn28_2", *known]))


def build_model(name: str, num_classes: int, in_channels: int = 3, image_size: int | None = None) -> nn.Module:
    """A freshly initialised plain module, such as the files in a run's `weights/` load into."""
    blueprint = blueprint_for(name, allow_code=True)
    side = image_size or blueprint.design_size
    return blueprint.build(num_classes, (in_channels, side, side), int(torch.randint(2**62, ())), fetch=False)
