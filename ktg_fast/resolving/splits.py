"""The images that a job trains on and measures on. None that a node has trained on counts as held out."""

import base64
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data import Data, Split
from ..data.dataset import Size
from ..errors import InputError
from ..seeding import derive_seed
from .inheritance import split_as_format_1, stored_job

log = logging.getLogger(__name__)
TRAINED_ON = "trained_on"  # in a weights file's metadata
_KEY_BYTES = 6
_NEAR_TOTAL = 0.9  # of the held-out images
_MOST_CLASSES_SHOWN = 12
_TWIN = "%s was trained on the validation images, so the search trains its own twin of it"


@dataclass(frozen=True)
class Splits:
    data: Data
    train: Split
    held_out: Split
    name: str  # of the held-out split
    trained_on: np.ndarray  # the keys of `train`, and of what the supplied weights were trained on
    retrained: frozenset[Path] = frozenset()  # weights that know a search's validation images, so it trains a twin

    @property
    def commonest_share(self) -> float:
        return int(np.bincount(self.held_out.labels[self.held_out.rows]).max()) / len(self.held_out)

    def describe(self) -> None:
        counts = np.bincount(self.train.labels[self.train.rows], minlength=len(self.data.classes))
        listed = [f"{name}: {count:,}" for name, count in zip(self.data.classes, counts, strict=True)]
        more = f", …; {counts.min():,} to {counts.max():,} a class" if len(listed) > _MOST_CLASSES_SHOWN else ""
        sizes = f"{len(self.train):,} training and {len(self.held_out):,} {self.name} images"
        log.info(
            "%s: %s of %d classes (%s%s)",
            self.data.name,
            sizes,
            len(listed),
            ", ".join(listed[:_MOST_CLASSES_SHOWN]),
            more,
        )
        for place, count in self.data.unused.items():
            log.info("not used: %s images in %s", f"{count:,}", place)


def keys_of(split: Split) -> np.ndarray:
    return split.keys[split.rows] & np.uint64(256**_KEY_BYTES - 1)


def packed(keys: np.ndarray) -> str:
    return base64.b64encode(keys.astype("<u8")[:, None].view(np.uint8)[:, :_KEY_BYTES].tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    keys = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, _KEY_BYTES)
    return np.pad(keys, ((0, 0), (0, 8 - _KEY_BYTES))).view("<u8")[:, 0]


def unseen(split: Split, name: str, trained_on: np.ndarray, by: str, mend: str) -> Split:
    """`split` without the images that were trained on."""
    seen = np.isin(keys_of(split), trained_on)
    found = f"{int(seen.sum()):,} of the {len(split):,} {name} images are also {by}"
    if seen.mean() > _NEAR_TOTAL:
        raise InputError(f"{found}, so they would measure nothing; {mend}")
    if seen.any():
        log.warning("%s, and are left out of every figure", found)
    return replace(split, rows=split.rows[~seen])


def _of_unrecorded_images(metadata: Mapping[str, Any], data: Data) -> bool:
    """Format 1 did not record a file's training images. If it has this data's classes, they are taken to be these."""
    return TRAINED_ON not in metadata and tuple(metadata.get("classes", ())) == data.as_format_1().classes


def _from_format_1(path: Path, metadata: Mapping[str, Any], data: Data, size: Size, shape: tuple[int, ...]) -> bool:
    """Whether `path` holds weights from a job on this data that held images out by their position."""
    job = stored_job(path.parents[1]) if len(path.parents) > 1 else None
    if job is None:  # they were exported or copied
        return _of_unrecorded_images(metadata, data)
    if not split_as_format_1(job):
        return False
    if job["source"] == data.read_train(size).source_digest:
        return True
    same_place = job["data"] == data.name and Path(data.name).exists()
    if same_place and job["format"] == 1 and data.read_test is None and tuple(job["shape"]) == shape:
        raise InputError(
            f"{data.name}: has changed since {path} was trained, so the images that it has not seen cannot be told "
            "from the rest; give the data a test split, or train those weights again"
        )
    return same_place


def splits_for(
    data: Data,
    size: Size,
    shape: tuple[int, ...],
    validation: float | None,
    seed: int,
    supplied: Mapping[Path, Mapping[str, Any]] | None,
    trusted: Collection[Path] = (),
) -> Splits:
    """With `validation`, that share of the training data is held out and the test split is never read.

    `supplied` is the metadata of the nodes' weights files. With None, the held-out images are taken as they come.
    """
    older = [path for path, metadata in (supplied or {}).items() if _from_format_1(path, metadata, data, size, shape)]
    data = data.as_format_1() if older else data
    if validation is None:
        (train, held_out), name = data.train_and_test(size), data.test_name
        whole = train
    else:
        whole, name = data.train(size), "validation"
        train, held_out = whole.divided(validation, derive_seed(seed, "validation"))
    trained_on, retrained = np.unique(keys_of(train)), set()
    if supplied is None:
        return Splits(data, train, held_out, name, trained_on)

    held_out = unseen(
        held_out, name, trained_on, f"training images of {data.name}", "give a test split of other images"
    )
    for path, metadata in supplied.items():
        keys = (
            unpacked(metadata[TRAINED_ON]) if TRAINED_ON in metadata else keys_of(whole)[: None if path in older else 0]
        )
        known = np.isin(keys_of(held_out), keys)
        if path in trusted:
            if known.any():
                log.warning(
                    "%s was trained on %d of the %s images, so the figures are too high", path, known.sum(), name
                )
        elif validation is not None and known.mean() > 0.5:
            log.warning(_TWIN, path)
            retrained.add(path)
        else:
            held_out = unseen(
                held_out, name, keys, f"among those that {path} was trained on", "measure on other images"
            )
            trained_on = np.union1d(trained_on, keys)
    return Splits(data, train, held_out, name, trained_on, frozenset(retrained))


def with_twins(splits: Splits, supplied: Mapping[Path, Mapping[str, Any]]) -> Splits:
    """For weights that come after the validation images are settled. Those that may know any of them get a twin."""
    retrained = set(splits.retrained)
    for path, metadata in supplied.items():
        keys = unpacked(metadata.get(TRAINED_ON, ""))
        if np.isin(keys_of(splits.held_out), keys).any() or _of_unrecorded_images(metadata, splits.data):
            log.warning(_TWIN, path)
            retrained.add(path)
    return replace(splits, retrained=frozenset(retrained))
