"""Any torch Dataset of images and labels. Nothing says when one has changed, so it is read anew for each job."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ..errors import InputError, unknown
from ..files import cache_folder, storing
from .arrays import encoded, label_values, plain_labels
from .cache import write_images
from .dataset import Contents, Size, Split
from .pictures import as_shown, opened, picture_key, shown_key, shown_pixels
from .torch_items import (
    Origin,
    check_repeats,
    is_image_folder,
    item_of,
    origins,
    own_generators,
    pair,
    picture_of,
    plain_label,
)

_TRAINING = "the training Dataset"


@dataclass
class _Part:
    """The items that come from one Dataset, which numbers its classes in its own way."""

    rows: list[int]
    labels: list
    names: list[str] | None


def _labels(dataset: Any, indices: list[int]) -> list:
    def read(index: int) -> Any:
        return plain_label(pair(item_of(dataset, index))[1])

    stated = [label for _, label in dataset.samples] if is_image_folder(dataset) else getattr(dataset, "targets", None)
    if stated is not None and len(stated) == len(dataset) and getattr(dataset, "target_transform", None) is None:
        labels = [plain_label(stated[index]) for index in indices]
        if all(labels[n] == read(indices[n]) for n in range(0, len(indices), -(-len(indices) // 32))):
            return labels
    return [read(index) for index in indices]


def _own_names(dataset: Any) -> list[str] | None:
    features = getattr(dataset, "features", None)  # Hugging Face's
    names = getattr(features.get("label"), "names", None) if isinstance(features, dict) else None
    names = getattr(dataset, "classes", names)
    if not isinstance(names, list | tuple | np.ndarray):
        return None
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _named_parts(dataset: Any, rows: list[int], indices: list[int]) -> list[_Part]:
    labels = _labels(dataset, indices)
    if getattr(dataset, "target_transform", None) is not None:
        return [_Part(rows, labels, None)]
    names = _own_names(dataset)
    # A wrapper, such as one that adds a transform, has the classes of the Dataset whose labels it passes on.
    for inner in () if names else getattr(dataset, "__dict__", {}).values():
        if isinstance(inner, Dataset) and hasattr(inner, "__len__") and len(inner) == len(dataset):
            with suppress(InputError):  # it may be the wrapper that makes images and labels of the items
                found = origins(inner, _TRAINING)
                if _joined(parts := _parts([found[index] for index in indices])) == labels:
                    return [replace(part, rows=[rows[row] for row in part.rows]) for part in parts]
    return [_Part(rows, labels, names)]


def _grouped(items: list[Origin]) -> list[tuple[Any, list[int], list[int]]]:
    """Each Dataset, the rows that come from it, and their indices in it."""
    rows: dict[int, list[int]] = {}
    for row, (dataset, _) in enumerate(items):
        rows.setdefault(id(dataset), []).append(row)
    return [(items[own[0]][0], own, [items[row][1] for row in own]) for own in rows.values()]


def _parts(items: list[Origin]) -> list[_Part]:
    return [part for group in _grouped(items) for part in _named_parts(*group)]


def _joined(parts: list[_Part]) -> list:
    by_row = {row: label for part in parts for row, label in zip(part.rows, part.labels, strict=True)}
    return [by_row[row] for row in range(len(by_row))]


def _opened(dataset: Any, place: str) -> tuple[list[Origin], list[_Part]]:
    with own_generators():
        if not (items := origins(dataset, place)):
            raise InputError(f"{place} is empty")
        for source, _, indices in _grouped(items):
            check_repeats(source, indices, place)
        return items, _parts(items)


def _all_names(parts: list[_Part]) -> list[str] | None:
    lists = [part.names for part in parts if part.names]
    if all(names == lists[0] for names in lists):
        return lists[0] if lists else None
    if len(lists) < len(parts):
        raise InputError(
            f"{_TRAINING} joins Datasets that number their classes differently with one that has no `classes`; "
            "give it those, so that they can be matched by name"
        )
    return sorted({name for names in lists for name in names})


def _renumbered(parts: list[_Part], names: list[str] | None, place: str) -> np.ndarray:
    """Every part's labels, as `names` numbers them."""
    number = {name: n for n, name in enumerate(names or ())}
    for part in parts:
        if names and part.names and part.names != names and not isinstance(part.labels[0], str):
            own = encoded(np.array(part.labels), list(range(len(part.names))), place)
            if strange := {part.names[label] for label in own} - number.keys():
                raise InputError(f"{place}: the training split has " + unknown("class", min(strange), names))
            part.labels = [number[part.names[label]] for label in own]
    return plain_labels(np.array(_joined(parts)), place)


def _classes(labels: np.ndarray, names: list[str] | None, given: Any) -> tuple[list, tuple[str, ...]]:
    found = np.unique(labels).tolist()
    if given is None and names and labels.dtype.kind != "U" and found[0] >= 0 and found[-1] < len(names):
        return found, tuple(names[label] for label in found)  # a Subset may leave classes out
    return label_values(labels, names if given is None else given, _TRAINING)


def _file_key(path: Path) -> int:
    with opened(path) as picture:
        clipped = picture.mode[0] in "IF"
    if clipped:
        raise InputError(f"{path}: has more than 8 bits, which ImageFolder clips; give the folder's path as the data")
    return picture_key(path)


def _split(items: list[Origin], labels: np.ndarray, channels: int, size: Size) -> Split:
    def read(row: int) -> tuple[np.ndarray, int]:
        dataset, index = items[row]
        picture = as_shown(picture_of(item_of(dataset, index)))
        # A file is the same picture under any transform, and when its folder is given by path.
        from_file = is_image_folder(dataset) and dataset.loader.__module__ == type(dataset).__module__
        key = _file_key(Path(dataset.samples[index][0])) if from_file else shown_key(picture)
        return shown_pixels(picture, size, channels), key

    with storing(cache_folder()), own_generators():
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache_folder()) as file:
            # One reader: a Dataset need not be safe to share between threads.
            keys = write_images(file, read, (len(items), *size, channels), 1)
            file.flush()
            return Split.whole(np.load(file.name, mmap_mode="c"), labels, keys=np.array(keys, np.uint64))


def data_from_datasets(train: Any, test: Any, validation: Any, classes: Any, flip: bool | None) -> Contents:
    items, parts = _opened(train, _TRAINING)
    names = _all_names(parts)
    labels = _renumbered(parts, names, _TRAINING)
    values, class_names = _classes(labels, names, classes)
    with own_generators():
        sample = [picture_of(item_of(dataset, index)) for dataset, index in items[:: max(1, len(items) // 32)]]
        spare = None if validation is None else origins(validation, "the validation Dataset")
    unused = {"the second Dataset (validation)": len(spare)} if spare else {}
    channels = 1 if all(picture.mode == "L" for picture in sample) else 3

    def read_held_out(dataset: Any, place: str, size: Size) -> Split:
        own_items, own_parts = _opened(dataset, place)
        own = _renumbered(own_parts, names, place)
        if names and own.dtype.kind != "U" and (lacking := set(own.tolist()) & set(range(len(names))) - set(values)):
            raise InputError(f'{place}: class "{names[min(lacking)]}" has no training images; add some')
        return _split(own_items, encoded(own, values, place), channels, size)

    width, height = sample[0].size
    uniform = all(picture.size == (width, height) for picture in sample)
    numbered = classes is None and not hasattr(train, "classes")
    return Contents(
        type(train).__name__,
        class_names,
        (height, width) if uniform else (min(height, width), min(height, width)),
        channels,
        flip=channels == 3 if flip is None else flip,
        photographs=True,
        read_train=partial(_split, items, encoded(labels, values, _TRAINING), channels),
        read_test=None if test is None else partial(read_held_out, test, "the test Dataset"),
        read_validation=None if validation is None else partial(read_held_out, validation, "the validation Dataset"),
        unused=unused,
        in_format_1={"classes": tuple(map(str, values))} if numbered else {},
    )
