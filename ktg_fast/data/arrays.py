"""Arrays as people save them: any channel order, grey or colour, float or integer, and labels of any kind."""

import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError, first_line, unknown
from .dataset import MAX_CLASSES, MAX_SIDE, Contents, Size, Split, image_keys
from .pictures import fitted_picture

MAX_NPZ_BYTES = 64 << 30  # unpacked
_CHANNEL_COUNTS = (1, 3, 4)
_KINDS = {"x": "x|images?|imgs?|data|inputs?|features|arr0", "y": "y|labels?|targets?|arr1"}
_SPLITS = {"train": "train|training|tr", "test": "test|testing|te", "val": "val|valid|validation|dev"}


def _usual_names(path: Path, keys: Collection[str]) -> dict[str, str]:
    """The file's own name for x_train, y_test, classes and so on."""
    found = {key.lower(): key for key in keys}

    def adopt(usual: str, pattern: str) -> None:
        fitting = [key for key in keys if re.fullmatch(pattern, re.sub(r"[\W_]", "", key.lower()))]
        if fitting and usual not in found:
            if len(fitting) > 1:
                raise InputError(f"{path}: both {fitting[0]} and {fitting[1]} could be {usual}; give one that name")
            found[usual] = fitting[0]

    if "arr_2" not in keys:  # the order of more than two unnamed arrays is anyone's guess
        for kind, words in _KINDS.items():
            for split, names in _SPLITS.items():
                adopt(f"{kind}_{split}", f"({words})({names})|({names})(set)?({words})")
            adopt(f"{kind}_train", words)
    adopt("classes", "(class|label|target)names")
    return found


def data_from_npz(path: Path) -> Contents:
    def read(key: str) -> np.ndarray:
        try:
            with np.load(path, allow_pickle=False) as file:
                return file[key]
        except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            if "pickle" in str(error):
                raise InputError(
                    f"{path}: {key} holds Python objects, which could run code; save it as numbers or as dtype=str"
                ) from error
            raise InputError(f"{path}: {key} cannot be read: {first_line(error)}") from error

    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    except (zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path}: is not a whole .npz file; write it with numpy.savez") from error
    if sum(sizes.values()) > MAX_NPZ_BYTES:
        raise InputError(f"{path}: unpacks to more than the limit of {MAX_NPZ_BYTES >> 30} GiB; use a folder of images")
    spelled = _usual_names(path, sizes)
    data = data_from_arrays(str(path), lambda key: read(spelled[key]), set(spelled), None)
    if spelled.get("classes", "classes").lower() != "classes":
        labels = np.unique(_as_column(read(spelled["y_train"]), str(path)))
        data = replace(data, in_format_1={**data.in_format_1, "classes": tuple(map(str, labels))})
    return data


def data_from_arrays(name: str, read: Callable[[str], np.ndarray], keys: set[str], flip: bool | None) -> Contents:
    has_test = bool(keys & {"x_test", "y_test"})
    for key in ("x_train", "y_train", *(("x_test", "y_test") if has_test else ())):
        if key not in keys:
            raise InputError(f"{name}: has no array {key}; it holds {', '.join(sorted(keys)) or 'nothing'}")
    raw = read("x_train")
    # One decision serves both splits.
    unit_range = raw.dtype.kind in "fb" and bool(raw.size) and float(raw.max()) <= 1
    images = _as_images(raw, unit_range, f"{name}: x_train")
    labels = _as_column(read("y_train"), f"{name}: y_train")
    values, classes = label_values(labels, read("classes") if "classes" in keys else None, f"{name}: y_train")

    def split(x: np.ndarray, y: np.ndarray, which: str, size: Size) -> Split:
        if len(x) != len(y):
            raise InputError(f"{name}: x_{which} has {len(x):,} images, but y_{which} has {len(y):,} labels")
        if x.shape[1:] != images.shape[1:]:
            raise InputError(f"{name}: x_{which} has images of {list(x.shape[1:])}, unlike x_train's")
        return Split.whole(_shrunk(x, size), encoded(y, values, f"{name}: y_{which}"), keys=image_keys(x))

    def read_split(which: str, size: Size) -> Split:
        x = _as_images(read(f"x_{which}"), unit_range, f"{name}: x_{which}")
        return split(x, _as_column(read(f"y_{which}"), f"{name}: y_{which}"), which, size)

    held_out: dict[str, Any] = {"read_test": partial(read_split, "test") if has_test else None}
    if {"x_val", "y_val"} <= keys and has_test:
        unused = {"x_val (validation)": len(_as_column(read("y_val"), f"{name}: y_val"))}
        held_out |= {"read_validation": partial(read_split, "val"), "unused": unused}
    elif {"x_val", "y_val"} <= keys:
        held_out = {"read_test": partial(read_split, "val"), "in_format_1": held_out}
    channels = images.shape[3]
    return Contents(
        name,
        classes,
        (images.shape[1], images.shape[2]),
        channels,
        flip=channels == 3 if flip is None else flip,  # grey arrays are most often digits or letters
        photographs=False,
        read_train=lambda size: split(images, labels, "train", size),
        **held_out,
    )


def _as_images(x: np.ndarray, unit_range: bool, place: str) -> np.ndarray:
    if x.ndim not in (3, 4) or not x.size or x.dtype.kind not in "fiub":
        raise InputError(
            f"{place}: is {x.dtype} {list(x.shape)}; images are numbers [n, H, W], [n, H, W, C] or [n, C, H, W]"
        )
    if x.ndim == 3:
        x = x[..., None]
    else:
        first, last = x.shape[1] in _CHANNEL_COUNTS, x.shape[3] in _CHANNEL_COUNTS
        if first == last:
            first, last = x.shape[2] == x.shape[3], x.shape[1] == x.shape[2]
        if first == last:
            raise InputError(
                f"{place}: cannot tell which axis of {list(x.shape)} is the channels; pad or crop to squares"
            )
        x = x.transpose(0, 2, 3, 1) if first else x
    if max(x.shape[1:]) > MAX_SIDE:
        raise InputError(f"{place}: images of {list(x.shape[1:])} are past the limit of {MAX_SIDE} a side")
    return as_pixels(x, unit_range, place)


def as_pixels(x: np.ndarray, unit_range: bool, place: str) -> np.ndarray:
    if x.dtype != np.uint8:
        low, high = float(x.min()), float(x.max())
        top = 1 if unit_range else 255
        # Floats that stay this low are not on a scale of 255: they are normalised, or on the other split's scale.
        if not (low >= 0 and high <= top) or (x.dtype.kind == "f" and top == 255 and 0 < high < 8):
            raise InputError(
                f"{place}: has values from {low:.3g} to {high:.3g}; store raw pixels, 0 to 255 or 0 to 1 in both "
                "splits, and leave normalisation to training"
            )
        x = np.rint(x.astype(np.float32) * (255 / top)).astype(np.uint8)
    return np.require(x, requirements=["C", "W"])


def _shrunk(images: np.ndarray, size: Size) -> np.ndarray:
    """The device resamples without antialiasing, so larger images are brought down here, once."""
    if images.shape[1] <= size[0] and images.shape[2] <= size[1]:
        return images
    out = np.empty((len(images), *size, images.shape[3]), np.uint8)
    for index, channel in np.ndindex(len(images), images.shape[3]):
        out[index, ..., channel] = fitted_picture(Image.fromarray(images[index, ..., channel]), size)
    return out


def _as_column(y: np.ndarray, place: str) -> np.ndarray:
    if y.ndim == 2 and 1 in y.shape:
        y = y.ravel()
    elif y.ndim == 2 and y.dtype.kind in "fiub" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim != 1 or not len(y):
        raise InputError(f"{place}: has shape {list(y.shape)}; give one label for each image")
    return plain_labels(y, place)


def plain_labels(y: np.ndarray, place: str) -> np.ndarray:
    """Integers, or text where the labels are not all whole numbers."""
    if y.dtype.kind in "SU":
        y = np.strings.strip(np.strings.decode(y) if y.dtype.kind == "S" else y)
        numeric = np.strings.isdecimal(y).all() and np.strings.str_len(y).max() < 18
        return y.astype(np.int64) if numeric else y
    if y.dtype.kind not in "fiub" or not (np.isfinite(y) & (y == np.floor(y))).all():
        raise InputError(f"{place}: labels are whole numbers or text")
    return y.astype(np.int64)


def label_values(
    labels: np.ndarray, names: Sequence[str] | np.ndarray | None, place: str
) -> tuple[list, tuple[str, ...]]:
    """The label that stands for each class, and the classes' names."""
    found = np.unique(labels).tolist()
    if names is not None:
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in np.ravel(names).tolist()]
    if labels.dtype.kind == "U":
        values = list(names or found)
    else:
        count = len(names) if names else found[-1] + (found[0] != 1)
        if found[0] < 0 or count > MAX_CLASSES:
            bad = found[0] if found[0] < 0 else found[-1]
            raise InputError(f"{place}: the label {bad} is out of range; number the classes from 0 or from 1")
        start = int(found[0] == 1 and found[-1] == count)
        values = list(range(start, start + count))
    present = set(found)
    if stray := present - set(values):
        raise InputError(f"{place}: the label {min(stray)} is out of range for the {len(values)} names in `classes`")
    for value, name in zip(values, names or values, strict=True):
        if value not in present:
            raise InputError(f'{place}: class "{name}" has no training images; add some, or renumber the labels')
    return values, tuple(names or map(str, values))


def encoded(labels: np.ndarray, values: list, place: str) -> np.ndarray:
    index = {value: number for number, value in enumerate(values)}
    try:
        return np.array([index[label] for label in labels.tolist()], np.int64)
    except KeyError as error:
        raise InputError(
            f"{place}: the training split has " + unknown("class", error.args[0], map(str, values))
        ) from None
