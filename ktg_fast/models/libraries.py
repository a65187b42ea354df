"""Blueprints for torchvision's and timm's classifiers."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..errors import InputError, import_extra, unknown
from .blueprint import Blueprint
from .weights import fitted

# These fail on small pictures, whatever their weights.
_NEED_LARGE_PICTURES = ("alexnet", "inception", "maxvit", "vit_", "squeezenet")
# Their weights were ported from TensorFlow, and expect pixels in [-1, 1].
_PORTED = ("googlenet", "inception_v3")


def torchvision_names() -> list[str]:
    import torchvision.models

    return torchvision.models.list_models(module=torchvision.models)


def torchvision_blueprint(name: str, pretrained: bool) -> Blueprint:
    import torchvision.models

    weights = torchvision.models.get_model_weights(name).DEFAULT
    preparation = weights.transforms()

    def factory(num_classes: int, image_size: int) -> nn.Module:
        options: dict[str, Any] = {"image_size": image_size} if name.startswith("vit_") else {}
        if name in _PORTED:
            options["init_weights"] = True
        module = torchvision.models.get_model(name, num_classes=num_classes, **options)
        if name.startswith("mnasnet"):  # its own loader demands a version, which safetensors cannot hold
            module._load_from_state_dict = partial(nn.Module._load_from_state_dict, module)
        return module

    def with_weights(num_classes: int, image_size: int) -> nn.Module:
        from torchvision.models.vision_transformer import interpolate_embeddings

        module = factory(num_classes, image_size)
        state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        if name.startswith("vit_"):
            state = interpolate_embeddings(image_size, module.patch_size, state)
        own = module.state_dict()
        # Only the heads differ in shape. They keep their fresh weights.
        heads = {key: own[key] for key, value in state.items() if key in own and value.shape != own[key].shape}
        module.load_state_dict(fitted({**state, **heads}, own, weights.url))
        return module

    blueprint = Blueprint(name, factory, preparation.crop_size[0], name.startswith(_NEED_LARGE_PICTURES), colour=True)
    if not pretrained:
        return blueprint
    normalize = ((0.5,) * 3,) * 2 if name in _PORTED else (tuple(preparation.mean), tuple(preparation.std))
    return replace(blueprint, needs_size=True, normalize=(normalize[0], normalize[1]), pretrained=with_weights)


def timm_blueprint(name: str, pretrained: bool | None) -> Blueprint:
    """A name with a tag, such as resnet18.a1_in1k, means those weights unless `pretrained` is false."""
    timm = import_extra("timm", "timm")
    if tuple(map(int, timm.__version__.split(".")[:2])) < (1, 1):
        # Earlier ones cache attention biases outside the state dict, so a model outlives the loading of other weights.
        raise InputError(f"timm {timm.__version__} is too old; run pip install --upgrade timm, for 1.1 or later")
    if not timm.is_model(name):
        raise InputError(unknown("timm model", name, timm.list_models()))
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise InputError(unknown("timm weights", name, tagged)) from None

    def factory(num_classes: int, image_size: int, load: bool = False) -> nn.Module:
        options = {"img_size": image_size} if config.fixed_input_size and image_size != config.input_size[1] else {}
        return timm.create_model(name, pretrained=load, num_classes=num_classes, **options)

    blueprint = Blueprint(f"timm/{name}", factory, config.input_size[1], config.fixed_input_size, colour=True)
    if pretrained or (pretrained is None and "." in name):
        normalize = tuple(config.mean), tuple(config.std)
        return replace(blueprint, needs_size=True, normalize=normalize, pretrained=partial(factory, load=True))
    return blueprint
