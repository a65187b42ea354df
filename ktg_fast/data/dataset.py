"""A data set: class names, and splits that are read only when asked for."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import digest

MAX_CLASSES = 100_000
MAX_SIDE = 4096
HOLDOUT = 0.2  # of a data set that comes with no test split
Size = tuple[int, int]


def array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(
        repr(array.shape).encode() + hashlib.sha256(np.ascontiguousarray(array).data).digest()
    ).hexdigest()[:20]


@dataclass(frozen=True, eq=False)
class Split:
    """Some `rows` of uint8 `images` [n, H, W, C] and their `labels` [n]. Subsets share the arrays."""

    images: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    images_digest: str

    @classmethod
    def whole(cls, images: np.ndarray, labels: np.ndarray, images_digest: str | None = None) -> "Split":
        return cls(images, labels.astype(np.int64), np.arange(len(labels)), images_digest or array_digest(images))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def source_digest(self) -> str:
        """Of the whole arrays, whichever rows this is."""
        return digest(self.images_digest, array_digest(self.labels))

    @property
    def fingerprint(self) -> str:
        return digest(self.source_digest, array_digest(self.rows))

    def divided(self, fraction: float, seed: int) -> "tuple[Split, Split]":
        """(the rest, a seeded, stratified `fraction`). Every class keeps an image in the rest."""
        labels = self.labels[self.rows]
        order = np.random.default_rng(seed).permutation(len(labels))
        order = order[np.argsort(labels[order], kind="stable")]
        # Every (1 / fraction)th image of the class-sorted order: unlike scikit-learn's split, any class size works.
        taken = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
        starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
        taken[starts[np.logical_and.reduceat(taken, starts)]] = False
        if not taken.any():
            raise InputError(f"{len(self)} images are too few to hold out {fraction:.0%} of them; add more")
        rest, part = (replace(self, rows=self.rows[np.sort(order[mask])]) for mask in (~taken, taken))
        return rest, part

    def with_holdout(self) -> "tuple[Split, Split]":
        """For data that has no test split. It is the same for every seed."""
        return self.divided(HOLDOUT, seed=0)

    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation, over about 16 million pixels."""
        pixels = self.images.shape[1] * self.images.shape[2]
        sample = self.images[self.rows[:: max(1, len(self) * pixels >> 24)]]
        counts = np.stack([np.bincount(sample[..., c].ravel(), minlength=256) for c in range(sample.shape[-1])])
        shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
        mean = shares @ levels
        deviation = np.sqrt(np.maximum(shares @ levels**2 - mean**2, 1e-6))
        return tuple(mean.round(4).tolist()), tuple(deviation.round(4).tolist())


Reader = Callable[[Size], Split]


@dataclass(frozen=True, eq=False)
class Data:
    """`read_train` and `read_test` take the size to store pictures at. Arrays that are smaller stay as they are."""

    name: str
    classes: tuple[str, ...]
    size: Size  # of the arrays, or of a typical picture
    channels: int
    flip: bool  # whether a mirrored image shows the same class
    photographs: bool  # decoded from files, so that any size can be had
    read_train: Reader
    read_test: Reader | None

    def __post_init__(self) -> None:
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise InputError(f"{self.name}: needs 2 to {MAX_CLASSES:,} classes, and has {len(self.classes):,}")
        if len(set(self.classes)) < len(self.classes):
            raise InputError(
                f'{self.name}: "{Counter(self.classes).most_common(1)[0][0]}" names two classes; rename one'
            )

    @staticmethod
    def from_arrays(
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        *,
        classes: Any = None,
        flip: bool | None = None,
    ) -> "Data":
        """Images and labels in any of the forms that an .npz file may hold."""
        from .arrays import data_from_arrays

        given = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test, "classes": classes}
        arrays = {key: np.asarray(value) for key, value in given.items() if value is not None}
        return data_from_arrays("arrays", arrays.__getitem__, set(arrays), flip)

    @staticmethod
    def from_datasets(train: Any, test: Any = None, *, classes: Any = None, flip: bool | None = None) -> "Data":
        """torch Datasets of (image, label). Each image is read once, so leave out random transforms."""
        from .torch_datasets import data_from_datasets

        return data_from_datasets(train, test, classes, flip)

    @property
    def test_name(self) -> str:
        return "test" if self.read_test else "holdout"

    def train(self, size: Size) -> Split:
        split = self.read_train(size)
        return split if self.read_test else split.with_holdout()[0]

    def train_and_test(self, size: Size) -> tuple[Split, Split]:
        split = self.read_train(size)
        return (split, self.read_test(size)) if self.read_test else split.with_holdout()
