"""The items of a torch Dataset: where each comes from, its picture and label, and whether it is the same each time."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from ..errors import InputError, first_line
from .arrays import as_pixels
from .pictures import as_shown, shown_key

_IMAGE_KEYS = ("image", "img", "images", "pixel_values", "picture", "input", "data", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "fine_label", "y")
_REREADS = 32
_REREADS_IF_DRAWING = 600  # enough for a transform that acts once in fifty times

Origin = tuple[Any, int]  # a Dataset that is not made of others, and an index into it


class _Listed(list):
    """The items of a stream. With them stays what may name their classes."""

    def __init__(self, stream: IterableDataset) -> None:
        super().__init__(stream)
        for name, value in vars(stream).items():
            if name in ("classes", "features") or isinstance(value, Dataset):
                setattr(self, name, value)


@contextmanager
def own_generators() -> Iterator[None]:
    """A Dataset may draw from the global generators. Here they are seeded, and afterwards they are as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _generator_states() -> tuple:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().numpy().tobytes()


def is_image_folder(dataset: Any) -> bool:
    """By name, since importing torchvision is slow."""
    return type(dataset).__module__ == "torchvision.datasets.folder" and type(dataset).__name__ == "ImageFolder"


def item_of(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except OSError as error:
        place = dataset.samples[index][0] if is_image_folder(dataset) else f"the Dataset's item {index}"
        raise InputError(f"{place}: cannot be read ({first_line(error)}); replace or remove it") from error


def pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        lower = {str(key).lower(): value for key, value in item.items()}
        found = [[lower[key] for key in keys if key in lower] for keys in (_IMAGE_KEYS, _LABEL_KEYS)]
        if not all(found):
            raise InputError(f'the Dataset gives dicts of {", ".join(map(str, item))}; name two "image" and "label"')
        return found[0][0], found[1][0]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"the Dataset gives a lone {type(item).__name__}; give (image, label), or a dict of those")
    return item[0], item[1]


def plain_label(label: Any) -> Any:
    values = np.asarray(label.cpu() if isinstance(label, torch.Tensor) else label)
    if values.size == 1 and values.dtype.kind != "O":
        return values.item()
    if values.ndim == 1 and np.isin(values, (0, 1)).all() and values.sum() == 1:
        return int(values.argmax())
    raise InputError(f"the Dataset gives the label {str(label)[:60]}; give each image one class, as a number or a name")


def picture_of(item: Any) -> Image.Image:
    image = pair(item)[0]
    if isinstance(image, Image.Image):
        return image
    array = image.numpy(force=True) if isinstance(image, torch.Tensor) else np.asarray(image)
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,)):
        raise InputError(f"the Dataset gives shape {list(array.shape)}, which is no picture; use ktg_fast.Engine")
    pixels = as_pixels(array, array.dtype.kind in "fb", "the Dataset's image")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _content(item: Any) -> tuple[int, str]:
    return shown_key(as_shown(picture_of(item))), str(plain_label(pair(item)[1]))


def _random(place: str) -> InputError:
    return InputError(
        f"{place} gives another image or label each time that an item is read; remove its random transforms, such as "
        "RandomCrop and RandomHorizontalFlip. Training augments by itself: see the settings `augment` and `flip`"
    )


def origins(dataset: Any, place: str) -> list[Origin]:
    read = getattr(type(dataset), "__getitem__", None)  # a subclass with its own may change the items
    if read is Subset.__getitem__:
        inner = origins(dataset.dataset, place)
        return [inner[int(index)] for index in dataset.indices]
    if read is ConcatDataset.__getitem__:
        return [origin for part in dataset.datasets for origin in origins(part, place)]
    if isinstance(dataset, IterableDataset):
        items = _Listed(dataset)
        once = sorted(map(_content, items))
        for _ in range(-(-_REREADS_IF_DRAWING // max(1, len(items)))):
            if (again := sorted(map(_content, dataset))) and again != once:  # a stream may run only once
                raise _random(place)
        return [(items, index) for index in range(len(items))]
    if read is None or not hasattr(dataset, "__len__") or isinstance(dataset, str | Mapping | np.ndarray):
        raise InputError(
            f"{place} is a {type(dataset).__name__}; give a Dataset with a length (a DataLoader's is its `dataset`), "
            "or use Data.from_arrays"
        )
    return [(dataset, index) for index in range(len(dataset))]


def check_repeats(dataset: Any, indices: list[int], place: str) -> None:
    """Each image is read once for a job, so one draw of a random transform would stand for all its epochs."""
    sample = indices[:: -(-len(indices) // _REREADS)]
    before = _generator_states()
    first = [_content(item_of(dataset, index)) for index in sample]
    for turn in range(_REREADS if _generator_states() == before else _REREADS_IF_DRAWING):
        if _content(dataset[sample[turn % len(sample)]]) != first[turn % len(sample)]:
            raise _random(place)
