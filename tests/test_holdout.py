"""An image is known by its content, and stays on its side of a holdout."""

import hashlib
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from ktg_fast import Data, InputError, open_data
from ktg_fast.data import Split

from .parts import splits
from .trees import Tree, under

IMAGES = np.random.default_rng(0).integers(0, 256, (300, 6, 6, 3), np.uint8)
LABELS = np.arange(300) % 3


def keys(split):
    return set(split.keys[split.rows].tolist())


def test_a_key_is_of_the_content_alone(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8)
    images[3] = images[3, ..., :1]
    for image, name in zip(images, ("a/0.png", "a/1.bmp", "b/2.jpg", "b/3.png"), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).convert("L" if "3" in name else "RGB").save(tmp_path / name)
    images[2] = Image.open(tmp_path / "b/2.jpg")
    sources = tmp_path, ImageFolder(tmp_path, transforms.Resize(20)), Data.from_arrays(images, [0, 0, 1, 1])
    found = [open_data(source).read_train((side, side)).keys.tolist() for source in sources for side in (4, 4, 64)]
    assert len(set(found[0])) == 4 and found == [found[0]] * 9
    assert found[0][0] == int.from_bytes(hashlib.sha256(b"64 64 " + images[0].tobytes()).digest()[:8])


def test_a_large_photo_keeps_its_key_when_its_tags_change(tmp_path):
    for name, colour, comment in (("a/0", "red", "one"), ("a/1", "red", "another"), ("b/0", "blue", "one")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (1100, 1000), colour).save(tmp_path / f"{name}.jpg", comment=comment)
    small, large = (open_data(tmp_path).read_train((side, side)).keys.tolist() for side in (8, 600))
    assert small == large and small[0] == small[1] != small[2]


def test_an_image_stays_on_its_side_whichever_others_there_are():
    held_out, opened = keys(splits(Data.from_arrays(IMAGES, LABELS))[1]), []
    assert 45 < len(held_out) < 75

    @given(st.integers(0, 9999), st.lists(st.integers(1, 30), min_size=2, max_size=4))
    def check(seed, counts):
        rows = np.random.default_rng(seed).integers(0, 300, sum(counts))  # with some copies
        labels = np.repeat(np.arange(len(counts)), counts)
        try:
            train, holdout = splits(Data.from_arrays(IMAGES[rows], labels))
        except InputError as error:
            assert "too few" in str(error) and len(set(rows)) <= len(counts)
            opened.append(False)
        else:
            assert len(train) + len(holdout) == len(rows) and not keys(train) & keys(holdout)
            assert keys(holdout) <= held_out or len(keys(holdout)) == 1  # or nothing would be held out
            bare = [keys(replace(train, rows=train.rows[labels[train.rows] == k])) for k in range(len(counts))]
            assert keys(train) & held_out <= set().union(*(own for own in bare if own <= held_out))
            assert set(labels[train.rows]) == set(labels)
            opened.append(True)

    check()
    assert np.mean(opened) > 0.7


def test_a_class_with_one_image_trains_on_it():
    labels = LABELS % 2
    labels[splits(Data.from_arrays(IMAGES, LABELS))[1].rows[0]] = 2
    train, holdout = splits(Data.from_arrays(IMAGES, labels, classes=["a", "b", "rare"]))
    assert (labels[train.rows] == 2).sum() == 1 and 2 not in labels[holdout.rows]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 4)), max_size=40), st.integers(0, 99))
def test_copies_stay_together_in_a_validation_split(extra, seed):
    rows, labels = np.array([*((k, 0) for k in range(100, 120)), *extra]).T
    rest, part = Split.whole(IMAGES[rows], labels).divided(0.3, seed)
    assert not keys(rest) & keys(part) and len(rest) + len(part) == len(rows) and set(labels[rest.rows]) == set(labels)


def test_format_1_is_divided_as_it_was(tmp_path):
    """The expected values are ktg_fast 0.1.0's."""
    assert Split.whole(IMAGES[:20], LABELS[:20]).divided(0.3, 5)[1].rows.tolist() == [1, 6, 11, 13, 14, 18]
    data = Data.from_arrays(IMAGES[np.arange(40) % 25], LABELS[:40]).as_format_1()
    found = [*splits(data), *data.train((6, 6)).divided(0.25, 1)]
    assert [split.fingerprint for split in found] == [
        "dcbb429ce2626158ec3c",
        "af4a296883a7dc33db94",
        "6347c8389433e21634af",
        "6d5c8a4b622a68bfd20d",
    ]
    Tree(tmp_path, *under("train", "dev", classes=("10", "9", "b", "B"), count=11), "train/b/5/0.png")
    assert [split.fingerprint for split in splits(open_data(tmp_path).as_format_1())] == [
        "74b8903793ac70438985",
        "6bda2eb8a171cf6ebb22",
    ]
