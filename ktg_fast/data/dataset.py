"""A data set: class names, and splits that are read only when asked for."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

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


def bytes_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def image_key(pixels: np.ndarray) -> int:
    """Of uint8 [H, W, C]. Grey is the same image in one channel or three. Stored runs depend on this definition."""
    content = pixels.tobytes()
    if pixels.shape[2] == 3 and content[:96:3] == content[1:96:3] and content[::3] == content[1::3] == content[2::3]:
        content = content[::3]
    return bytes_key(b"%d %d " % pixels.shape[:2] + content)


def image_keys(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(image_key, images), np.uint64)


def printable(text: object) -> str:
    """With the bytes of a file name that are not UTF-8 written as escapes."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


@dataclass(frozen=True, eq=False)
class Split:
    """Some `rows` of uint8 `images` [n, H, W, C], their `labels` [n] and their `keys` [n]. Subsets share the arrays."""

    images: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    images_digest: str
    keys: np.ndarray  # uint64, of each image's own content, before it was resized
    by_position: bool = False  # divided as in format 1, which knew no keys

    @classmethod
    def whole(
        cls, images: np.ndarray, labels: np.ndarray, images_digest: str | None = None, keys: np.ndarray | None = None
    ) -> "Split":
        keys = image_keys(images) if keys is None else keys
        return cls(images, labels.astype(np.int64), np.arange(len(labels)), images_digest or array_digest(images), keys)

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
        """(the rest, a seeded, stratified `fraction`). Copies stay together. Each class keeps an image in the rest."""
        labels, keys = self.labels[self.rows], self.rows if self.by_position else self.keys[self.rows]
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        order = firsts[np.random.default_rng(seed).permutation(len(firsts))]
        order = order[np.argsort(labels[order], kind="stable")]
        # Every (1 / fraction)th image of the class-sorted order: unlike scikit-learn's split, any class size works.
        chosen = order[np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0]
        taken = np.isin(keys, keys[chosen])
        bare = order[~np.isin(labels[order], labels[~taken])]
        taken &= ~np.isin(keys, keys[bare[np.unique(labels[bare], return_index=True)[1]]])
        taken &= ~np.isin(keys, keys[~np.isin(labels, labels[~taken])])  # a class of copies of other classes' images
        return self._parted(taken, fraction)

    def with_holdout(self) -> "tuple[Split, Split]":
        """For data that has no test split. An image's side follows from its key, unless a side would be bare."""
        if self.by_position:
            return self.divided(HOLDOUT, seed=0)
        keys, labels = self.keys[self.rows], self.labels[self.rows]
        highest = np.zeros(labels.max() + 1, np.uint64)  # each class trains on this one, whichever side it falls on
        np.maximum.at(highest, labels, keys)
        free = ~np.isin(keys, highest[labels])
        bound = max(np.uint64(HOLDOUT * 2**64), keys[free].min() + np.uint64(1)) if free.any() else 0
        return self._parted(free & (keys < bound), HOLDOUT)

    def _parted(self, taken: np.ndarray, fraction: float) -> "tuple[Split, Split]":
        if not taken.any():
            different = len(np.unique(self.keys[self.rows]))
            raise InputError(f"{different} different images are too few to hold out {fraction:.0%} of them; add more")
        return replace(self, rows=self.rows[~taken]), replace(self, rows=self.rows[taken])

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
class Contents:
    """What a loader found. The readers take the size to store pictures at. Arrays that are smaller stay as they are."""

    name: str
    classes: tuple[str, ...]
    size: Size  # of the arrays, or of a typical picture
    channels: int
    flip: bool  # whether a mirrored image shows the same class
    photographs: bool  # decoded from files, so that any size can be had
    read_train: Reader
    read_test: Reader | None
    read_validation: Reader | None = None  # a third split, which is neither trained nor tested on
    unused: Mapping[str, int] = field(default_factory=dict)  # "place (reason)": images neither trained nor tested on
    by_position: bool = False  # see Split
    in_format_1: Mapping[str, Any] = field(default_factory=dict)  # the fields that format 1 read otherwise

    def __post_init__(self) -> None:
        for name in (self.name, *self.classes):
            if printable(name) != name:  # a job records these as text
                raise InputError(printable(f'{self.name}: the name "{name}" is not UTF-8; rename it'))
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise InputError(f"{self.name}: needs 2 to {MAX_CLASSES:,} classes, and has {len(self.classes):,}")
        if len(set(self.classes)) < len(self.classes):
            raise InputError(
                f'{self.name}: "{Counter(self.classes).most_common(1)[0][0]}" names two classes; rename one'
            )

    def as_format_1(self) -> Self:
        """With the splits and class names that a job of format 1 recorded."""
        return replace(self, by_position=True, **self.in_format_1)

    @property
    def test_name(self) -> str:
        return "test" if self.read_test else "holdout"

    def train(self, size: Size) -> Split:
        if self.read_test is None:
            return self.train_and_test(size)[0]
        return replace(self.read_train(size), by_position=self.by_position)

    def train_and_test(self, size: Size) -> tuple[Split, Split]:
        if self.read_test:
            return self.train(size), self.read_test(size)
        whole = replace(self.read_train(size), by_position=self.by_position)
        try:
            return whole.with_holdout()
        except InputError as error:
            raise InputError(f"{self.name}: {error}, or give a test split") from None
