"""Any torch Dataset of (image, label). Nothing says when one has changed, so it is read anew for each job."""

import functools
import tempfile
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset

from ..errors import InputError
from ..files import cache_folder, storing
from .arrays import as_pixels, encoded, label_values, plain_labels
from .cache import write_images
from .dataset import Data, Size, Split
from .pictures import picture_pixels


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,)):
        raise InputError(f"the Dataset gives shape {list(array.shape)}, which is no picture; use ktg_fast.Engine")
    pixels = as_pixels(array, array.dtype.kind in "fb", "the Dataset's image")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _items(dataset: Any) -> Any:
    items = list(dataset) if isinstance(dataset, IterableDataset) else dataset
    if not len(items):
        raise InputError("the Dataset is empty")
    return items


def _labels(dataset: Any, place: str) -> np.ndarray:
    plain = getattr(dataset, "target_transform", None) is None and hasattr(dataset, "targets")
    labels = dataset.targets if plain else [dataset[i][1] for i in range(len(dataset))]
    return plain_labels(np.array([np.asarray(label).item() for label in labels]), place)


def data_from_datasets(train: Any, test: Any, classes: Any, flip: bool | None) -> Data:
    train = _items(train)
    first = _picture(train[0][0])
    labels = _labels(train, "the training Dataset")
    if classes is None and getattr(train, "target_transform", None) is None:
        classes = getattr(train, "classes", None)
    values, names = label_values(labels, classes, "the training Dataset")
    sample = [_picture(train[i][0]) for i in range(0, len(train), max(1, len(train) // 32))]
    channels = 1 if all(picture.mode == "L" for picture in sample) else 3

    def split(dataset: Any, labels: np.ndarray, place: str, size: Size) -> Split:
        shape = len(dataset), *size, channels
        with storing(cache_folder()):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=cache_folder()) as file:
                # One reader: a Dataset need not be safe to share between threads.
                write_images(file, lambda i: picture_pixels(_picture(dataset[i][0]), size, channels), shape, 1)
                file.flush()
                return Split.whole(np.load(file.name, mmap_mode="c"), encoded(labels, values, place))

    def read_test(size: Size) -> Split:
        items = _items(test)
        return split(items, _labels(items, "the test Dataset"), "the test Dataset", size)

    uniform = all(picture.size == first.size for picture in sample)
    size = (first.height, first.width) if uniform else (min(first.size),) * 2
    read_train = functools.partial(split, train, labels, "the training Dataset")
    flip = channels == 3 if flip is None else flip
    name = type(train).__name__
    return Data(name, names, (size[0], size[1]), channels, flip, True, read_train, None if test is None else read_test)
