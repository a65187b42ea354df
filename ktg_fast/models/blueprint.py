"""A blueprint builds a model for a data set, and says what input it wants."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import InputError, KtgError, first_line
from ..seeding import seeded

Factory = Callable[..., nn.Module]
Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # mean and standard deviation, for each channel
Shape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class Blueprint:
    name: str
    factory: Factory
    design_size: int = 224  # the side of the pictures that it was designed for
    needs_size: bool = False  # whether it wants that size even for small pictures
    custom: bool = False  # the user's code, which may change under the same name
    colour: bool = False  # whether grey pictures must be repeated over three channels
    normalize: Statistics | None = None  # what its pretrained weights expect, if it has any
    pretrained: Factory | None = None  # the factory that downloads those weights

    def input_shape(self, shape: Shape) -> Shape:
        return (3, *shape[1:]) if self.colour and shape[0] == 1 else shape

    def build(self, classes: int, shape: Shape, seed: int = 0, *, fetch: bool = True) -> nn.Module:
        """Call the factory under `seed`, with those of num_classes, in_channels and image_size that it takes."""
        factory = self.pretrained if fetch and self.pretrained else self.factory
        parameters, shape = inspect.signature(factory).parameters, self.input_shape(shape)
        offered = {"num_classes": classes, "in_channels": shape[0], "image_size": shape[1]}
        arguments: dict[str, Any] = {name: value for name, value in offered.items() if name in parameters}
        if "num_classes" not in parameters:
            named = [p for p in parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            if required := [p.name for p in named if p.default is p.empty and p.name not in offered]:
                arguments[required[0]] = classes
            elif any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                arguments["num_classes"] = classes
        try:
            with seeded(seed):
                module = factory(**arguments)
                if not isinstance(module, nn.Module):
                    raise InputError(f'model "{self.name}": the factory must return a torch.nn.Module')
                if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
                    module.eval()(torch.zeros(1, *shape))
        except KtgError:
            raise
        except Exception as error:
            raise InputError(f'model "{self.name}": cannot be built: {first_line(error)}') from error
        return module
