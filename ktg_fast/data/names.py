"""What the name of a folder, a table or a split says about the pictures that it stands for."""

import re
import unicodedata
from functools import lru_cache

TRAIN, UNLABELLED = "train", "unlabelled"
# Of the held-out splits that have labels, the first in this order is the test split.
ROLES = {
    TRAIN: ("train", "training", "trainval"),
    "test": ("test", "testing"),
    "holdout": ("holdout", "heldout"),
    "val": ("val", "valid", "validation"),
    "eval": ("eval", "evaluation"),
    "dev": ("dev",),
    UNLABELLED: ("pred", "predict", "prediction", "predictions", "inference", "unlabelled", "unlabeled"),
}
ROLE_WORDS = [word for words in ROLES.values() for word in words]
_PICTURES = {"image", "images", "img", "imgs", "pictures", "photos", "jpg", "jpeg", "png", "data", "dataset", "set"}
_SHARDS = {"part", "shard", "chunk", "batch", "fold"}


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """Of seg_train, val2017, trainLabels, TestSet, testset or hold-out."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(hold|held)[-_ ]out", r"\1out", spaced)
    spaced = re.sub(rf"({'|'.join(ROLE_WORDS)})(?=set|data|images|imgs|labels)", r"\1 ", spaced)
    return tuple(re.findall(r"[^\W\d_]+", spaced))


@lru_cache(4096)
def role_of(name: str) -> str | None:
    return next((role for role, known in ROLES.items() if set(known) & set(words(name))), None)


def rank(name: str) -> int:
    return min(ROLE_WORDS.index(word) for word in words(name) if word in ROLE_WORDS)


def only_names_a_split(name: str) -> bool:
    """True of test_images, and not of "test tube"."""
    return role_of(name) is not None and set(words(name)) <= {*ROLE_WORDS, *_PICTURES, "seg"}


def is_container(name: str) -> bool:
    """Such as images or images_part_2, which say nothing of a class."""
    found = set(words(name))
    numbered = bool(found & {*_SHARDS, "images"}) and name[-1].isdigit()
    return bool(found) and (found <= _PICTURES or (numbered and (found <= _SHARDS or "images" in found)))
