"""Arrays, built-in data sets and torch Datasets, and the batches that are cut from them."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from ktg_fast import Data, InputError, Settings, open_data, preset, register_data, train
from ktg_fast.data import Augmentation, Batch, DeviceImages, Feed, Split

from .parts import TINY, class_folders, cli, colour_arrays, colours, splits

CLEAN = colour_arrays(train=24, test=8)


def saved(folder, **changes):
    np.savez(folder / "data.npz", **{key: value for key, value in (CLEAN | changes).items() if value is not None})
    return folder / "data.npz"


def both(kind, change):
    return {f"{kind}_{split}": change(CLEAN[f"{kind}_{split}"]) for split in ("train", "test")}


@pytest.mark.parametrize(
    "changes",
    [
        both("x", lambda x: x.transpose(0, 3, 1, 2)),
        both("x", lambda x: x / 255),
        both("x", lambda x: (x / 255).astype(np.float16)),
        both("x", lambda x: x.astype(np.float32)),
        both("x", lambda x: np.asfortranarray(x.astype(">i4"))),
        both("y", lambda y: y[:, None]),
        both("y", lambda y: y + 1),
        both("y", lambda y: y.astype(float)),
        both("y", lambda y: y.astype(str)),
        both("y", lambda y: np.array(["ant", "bee", "cat", "émeu"])[y]),
        both("y", lambda y: np.array([b"a", b"b", b"c", b"d"])[y]),
        both("y", lambda y: np.eye(4)[y]),
        both("y", lambda y: y + 1) | {"classes": list("wxyz")},
    ],
)
def test_arrays_mean_what_they_appear_to(tmp_path, changes):
    for split, name in zip(splits(saved(tmp_path, **changes)), ("train", "test"), strict=True):
        assert np.array_equal(split.images, CLEAN[f"x_{name}"]) and np.array_equal(split.labels, CLEAN[f"y_{name}"])


@pytest.mark.parametrize(
    "names",
    [
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "Xtr Ytr Xte Yte",
        "train_data train_targets valid_data valid_targets",
        "images labels x_val y_val",
        "X y",
        "arr_0 arr_1",
    ],
)
def test_arrays_under_other_usual_names(tmp_path, names):
    np.savez(tmp_path / "a.npz", **dict(zip(names.split(), CLEAN.values(), strict=False)), class_names=list("wxyz"))
    data = open_data(tmp_path / "a.npz")
    found = [read(data.size) for read in (data.read_train, data.read_test) if read]
    assert [a.tolist() for split in found for a in (split.images, split.labels)] == [
        array.tolist() for array in CLEAN.values()
    ][: len(names.split())]
    assert data.classes == tuple("wxyz") and data.as_format_1().classes == tuple("0123")


def test_validation_arrays_are_a_third_split(tmp_path):
    data = open_data(saved(tmp_path, val_images=CLEAN["x_test"][:5], val_labels=np.eye(9)[[0, 1, 2, 3, 0]]))
    assert data.read_validation(data.size).labels.tolist() == [0, 1, 2, 3, 0] and len(splits(data)[1]) == 8
    assert data.unused == {"x_val (validation)": 5}


@pytest.mark.parametrize("change", [lambda x: x[..., 0], lambda x: x[..., :1], lambda x: x[:, None, :, :, 0]])
def test_grey_arrays_have_one_channel_and_are_not_flipped(tmp_path, change):
    data = open_data(saved(tmp_path, **both("x", change)))
    assert np.array_equal(splits(data)[0].images, CLEAN["x_train"][..., :1]) and not data.flip


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (both("x", lambda x: (x - 128.0) / 64), "store raw pixels"),
        (both("x", lambda x: x * np.nan), "store raw pixels"),
        ({"x_train": CLEAN["x_train"] / 255, "x_test": CLEAN["x_test"] * 1.0}, "x_test: .*in both splits"),
        ({"x_test": CLEAN["x_test"] / 255}, "x_test: .*in both splits"),
        (both("x", lambda x: x[:, :3, :5]), "cannot tell which axis"),
        (both("x", lambda x: x.reshape(len(x), -1)), r"images are numbers \[n, H, W\]"),
        (both("y", lambda y: y - 1), "label -1 is out of range"),
        (both("y", lambda y: y * 2), 'class "1" has no training images'),
        (both("y", lambda y: y * 10**12), "out of range"),
        (both("y", lambda y: y / 2), "whole numbers or text"),
        ({"classes": list("abc")}, "label 3 is out of range for the 3 names"),
        ({"classes": list("abca")}, '"a" names two classes'),
        ({"y_test": CLEAN["y_test"] + 1}, 'y_test: the training split has no class "4"'),
        ({"y_train": CLEAN["y_train"][:-1]}, "24 images, but y_train has 23"),
        ({"y_train": CLEAN["y_train"].astype(object)}, "could run code"),
        ({"y_test": None}, "has no array y_test"),
        (both("y", lambda y: y * 0), "needs 2 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"data.npz: .*{message}"):
        splits(saved(tmp_path, **changes))


@given(
    counts=st.lists(st.integers(1, 40), min_size=2, max_size=8), fraction=st.floats(0.1, 0.6), seed=st.integers(0, 99)
)
def test_a_held_out_part_is_stratified_and_apart(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts) + 1), [*counts, 20])
    whole = Split.whole(np.arange(len(labels), dtype=np.uint16).view(np.uint8).reshape(-1, 1, 2, 1), labels)
    rest, part = whole.divided(fraction, seed)
    assert sorted([*rest.rows, *part.rows]) == list(range(len(labels))) and set(labels[rest.rows]) == set(labels)
    assert (
        np.abs(np.bincount(labels[part.rows], minlength=len(counts) + 1) - fraction * np.bincount(labels)).max() <= 1.01
    )
    assert np.array_equal(whole.divided(fraction, seed)[1].rows, part.rows)


def batches(feed, fills, device="cpu"):
    found = []
    for fill in fills:
        found.append(
            (
                torch.empty(feed.batch_size, 3, 7, 7, device=device),
                torch.empty(feed.batch_size, dtype=torch.long, device=device),
            )
        )
        fill(Batch(*found[-1]))
    return [torch.cat(parts).cpu() for parts in zip(*found, strict=True)]


def test_streamed_data_gives_the_same_batches(device):
    split = splits(colours(train=50))[0]
    resident, streamed = (
        Feed(split, DeviceImages(split, torch.device(device), s), Augmentation("crop", True), 8) for s in (False, True)
    )
    expected = batches(resident, resident.training(3, 1), device)
    assert len(expected[0]) == 48 and all(
        map(torch.equal, batches(streamed, streamed.training(3, 1), device), expected)
    )
    assert torch.equal(batches(streamed, streamed.training(3, 1, first_step=2), device)[0], expected[0][16:])
    assert not torch.equal(batches(resident, resident.training(3, 2), device)[1], expected[1])


def test_a_bootstrap_sample_is_drawn_once_for_a_run():
    split = splits(colours(train=400))[0]
    feed = Feed(split, DeviceImages(split, torch.device("cpu")), Augmentation("none", False), 8)
    first, second, other = (
        sorted(feed.training_plan(seed, epoch, True)[0].flat) for seed, epoch in ((0, 1), (0, 2), (1, 1))
    )
    assert first == second != other and 230 < len(set(first)) < 275


def test_random_resized_crops_lie_inside_with_the_papers_aspects():
    top, left, height, width, _ = (
        Augmentation("crop", True).training_boxes(2000, (256, 256), np.random.default_rng(0)).T
    )
    assert min(top.min(), left.min()) >= 0 and max((top + height).max(), (left + width).max()) <= 256
    assert 0.98 < (width / height).min() < (width / height).max() < 1.32 and (width * height).min() < 0.1 * 256**2
    assert Augmentation("crop", True).evaluation_boxes(1, (256, 256)).tolist() == [[16, 16, 224, 224, 0]]


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_comes_through_torchvision(tmp_path, cache, monkeypatch, classes):
    """In the published file format. Only the checksums are waived, and without that the pickles stay shut."""
    kind = getattr(torchvision.datasets, f"CIFAR{classes}")
    folder = cache / "downloads" / kind.base_folder
    folder.mkdir(parents=True)
    images = np.random.default_rng(0).integers(0, 256, (classes, 3072), np.uint8)
    for name, _ in kind.train_list + kind.test_list:
        pixels = images if "test" in name else ~images
        (folder / name).write_bytes(
            pickle.dumps({"data": pixels, "labels" if classes == 10 else "fine_labels": list(range(classes))})
        )
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: [f"c{k}" for k in range(classes)]}))
    with pytest.raises(InputError, match="cannot be read"):
        open_data(folder)
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    assert np.array_equal(splits(f"CIFAR-{classes}")[1].images, images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    cli(f"train independent --models {TINY} --epochs 1 --batch-size 25 --data cifar{classes} --out", tmp_path / "run")
    assert Settings.load(tmp_path / "run/settings.yaml").flip


def test_fashion_mnist_from_debian():
    if not Path("/usr/share/datasets/fashion-mnist").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("dataset-fashion-mnist is not installed")
    data = open_data("fashion-mnist")
    train_split, test_split = splits(data)
    assert (train_split.images.shape, len(test_split)) == ((60_000, 28, 28, 1), 10_000)
    assert data.classes[train_split.labels[0]] == "Ankle boot" and train_split.statistics()[0][0] == pytest.approx(
        0.286, abs=0.003
    )


def test_digits_need_no_network_and_are_never_flipped():
    data = open_data("digits")
    assert [len(split) for split in splits(data)] == [1437, 360]
    assert Settings().with_augmentation(data, data.size).augmentation == Augmentation("shift", flip=False)


def test_torch_datasets_and_registered_data(tmp_path):
    tensors = [
        torch.utils.data.TensorDataset(
            torch.tensor(CLEAN[f"x_{s}"]).permute(0, 3, 1, 2) / 255, torch.tensor(CLEAN[f"y_{s}"])
        )
        for s in ("train", "test")
    ]
    assert [split.images.tolist() for split in splits(tuple(tensors))] == [
        CLEAN["x_train"].tolist(),
        CLEAN["x_test"].tolist(),
    ]
    class_folders(tmp_path / "data", 10)
    register_data("swatches", lambda: Data.from_datasets(torchvision.datasets.ImageFolder(tmp_path / "data")))
    assert open_data("swatches").classes == ("green", "red")
    assert (
        train(
            preset("independent", [TINY]),
            "swatches",
            tmp_path / "run",
            epochs=8,
            batch_size=4,
            schedule="cosine",
            allow_code=True,
        ).accuracy
        == 1
    )
