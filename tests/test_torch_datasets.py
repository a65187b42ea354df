"""torch Datasets: classes match by name, and random transforms are refused."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

from ktg_fast import Data, InputError, open_data

from .parts import splits
from .trees import Tree, under

NAMES = ("ash", "elm", "oak")


class Wrapped(Dataset):
    def __init__(self, inner, change=lambda image, label: (image, label)):
        self.inner, self.change = inner, change

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.change(*self.inner[index])


class Stream(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (self.inner[index] for index in range(len(self.inner)))


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path, *under("all", classes=NAMES, count=4), *under("late"), *under("ends", classes=NAMES[::2]))


def without_ash(folder):
    folder.samples = folder.samples[4:]  # which leaves `targets` stale
    return folder


@pytest.mark.parametrize(
    "build",
    [
        lambda whole, late, ends: (whole, late),
        lambda whole, late, ends: [whole, Subset(Subset(late, [3, 0, 1]), torch.tensor([0, 2]))],
        lambda whole, late, ends: (ConcatDataset([late, ends]), whole),
        lambda whole, late, ends: (whole, Subset(ends + late, [7, 0, 3, 4])),
        lambda whole, late, ends: random_split(late + (ends + whole), [0.8, 0.2], torch.Generator().manual_seed(0)),
        lambda whole, late, ends: (whole, ends, late),
        lambda whole, late, ends: (Subset(whole, range(4, 12)), late),
        lambda whole, late, ends: (without_ash(whole), late),
        lambda whole, late, ends: (Wrapped(Subset(whole, range(1, 12))), Wrapped(late)),
        lambda whole, late, ends: (whole, Wrapped(late + ends)),
        lambda whole, late, ends: (Wrapped(whole, lambda x, y: {"label": y, "Image": x, "id": 0}), late),
        lambda whole, late, ends: (whole, Stream(late)),
    ],
)
def test_classes_match_by_name(tree, build):
    data = open_data(build(*(ImageFolder(tree.root / name) for name in ("all", "late", "ends"))))
    for split in splits(data):
        expected = [tree.paths[number].split("/")[1] for number in split.images[:, 0, 0, 1]]
        assert [data.classes[label] for label in split.labels] == expected


def test_given_names_replace_the_training_datasets(tree):
    data = Data.from_datasets(ImageFolder(tree.root / "all"), ImageFolder(tree.root / "late"), classes=list("zyx"))
    assert data.classes == ("z", "y", "x") and splits(data)[1].labels.tolist() == [1, 1, 2, 2]


def test_format_1_numbered_the_classes_of_subsets(tree):
    assert open_data(Subset(ImageFolder(tree.root / "all"), range(11))).as_format_1().classes == ("0", "1", "2")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda whole, late: (late, whole), 'training split has no class "ash"'),
        (lambda whole, late: (Subset(whole, range(8)), late), 'class "oak" has no training images'),
        (lambda whole, late: whole + late + Wrapped(late, lambda x, y: (x, 1 - y)), "has no `classes`"),
        (lambda whole, late: Wrapped(whole, lambda x, y: {"scan": x, "grade": y}), "dicts of scan, grade"),
        (lambda whole, late: Wrapped(whole, lambda x, y: x), "a lone Image"),
        (lambda whole, late: Wrapped(whole, lambda x, y: (x, [1, 1, 0])), "one class"),
        (lambda whole, late: DataLoader(whole), "is a DataLoader"),
        (lambda whole, late: [whole] * 4, "has 4 parts"),
        (lambda whole, late: None, "is a NoneType"),
    ],
)
def test_what_cannot_be_read_is_named(tree, build, message):
    with pytest.raises(InputError, match=message):
        splits(build(ImageFolder(tree.root / "all"), ImageFolder(tree.root / "late")))


def test_a_damaged_file_is_named(tree):
    tree.write("all/elm/1.png", (tree.root / "all/elm/1.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"elm/1\.png: cannot be read"):
        open_data(ImageFolder(tree.root / "all"))


def mirrored_if(draw):
    return lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draw() < 0.5 else image


def states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


PICTURES = [(Image.fromarray(x), k % 2) for k, x in enumerate(np.arange(108, dtype=np.uint8).reshape(3, 6, 6))]


@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(0.02),
        transforms.RandomCrop(6, padding=1),
        transforms.ColorJitter(0.2),
        mirrored_if(random.random),
        mirrored_if(np.random.rand),
        mirrored_if(np.random.default_rng(0).random),
    ],
)
def test_random_transforms_are_refused(transform):
    drawing, before = Wrapped(PICTURES, lambda x, y: (transform(x), y)), states()
    fixed = Wrapped(PICTURES * 40)
    for source in (drawing, (fixed, drawing), fixed + Subset(drawing, [1]), Stream(drawing)):
        with pytest.raises(InputError, match="remove its random transforms"):
            splits(source)
    assert states() == before


def test_a_transform_that_draws_to_no_effect_is_kept():
    still, before = Wrapped(PICTURES, lambda x, y: (transforms.RandomHorizontalFlip(0)(x), y)), states()
    assert splits((still, still))[0].images.ravel().tolist() == list(range(108)) and states() == before
