"""Data as people really have it: arrays, folders, the published layouts, and torch Datasets."""

import gzip
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from ktg_fast import Data, InputError, Settings, TrainResult, open_data, preset, register_data, train
from ktg_fast.data import Augmentation, DeviceImages, Feed, Split
from ktg_fast.models import blueprint_for

from .parts import TINY, cli, colour_arrays, colours

CLEAN = colour_arrays(train=24, test=8)
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30)}


def saved(folder, **changes):
    np.savez(folder / "data.npz", **{key: value for key, value in (CLEAN | changes).items() if value is not None})
    return folder / "data.npz"


def both(kind, change):
    return {f"{kind}_{split}": change(CLEAN[f"{kind}_{split}"]) for split in ("train", "test")}


def splits(source, size=None):
    data = open_data(source)
    return data.train_and_test(size or data.size)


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
    whole = Split.whole(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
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
        fill(*found[-1])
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


def picture(path, colour="red", size=(20, 16)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, COLOURS[colour]).save(path)
    return path


def class_folders(root, count=6, size=(20, 16)):
    return [picture(root / colour / f"{k}.jpg", colour, size) for colour in COLOURS for k in range(count)]


def test_a_real_folder(tmp_path, caplog):
    root, grey = tmp_path / "my photos", (90, 90, 90)
    folder = root / "Train" / "ねこ"
    picture(root / "Train" / "e\u0301" / "deep" / "a.JPEG", "green", (300, 90))
    picture(root / "TEST" / "\u00e9" / "a.Png", "green")
    (root / "Train" / "__MACOSX").mkdir()
    folder.mkdir()
    for name in (".DS_Store", "._a.jpg", "Thumbs.db", "desktop.ini", "notes.txt"):
        (folder / name).write_bytes(b"junk")
    plain = Image.new("RGB", (16, 16), grey)
    for mode, name in (
        ("L", "grey.png"),
        ("P", "palette.gif"),
        ("RGBA", "alpha.png"),
        ("CMYK", "print.jpg"),
        ("RGB", "web.webp"),
    ):
        plain.convert(mode, palette=Image.Palette.ADAPTIVE).save(folder / name)
    Image.fromarray(np.full((16, 16), 90 * 257, np.uint16)).save(folder / "deep.png")
    sideways, exif = Image.new("RGB", (16, 16)), Image.Exif()
    sideways.paste((255, 255, 255), (0, 0, 8, 16))
    exif[0x0112] = 6
    sideways.save(folder / "z-rotated.jpg", exif=exif)

    data = open_data(root)
    train_split, test_split = data.train_and_test((16, 16))
    assert (
        data.classes == ("\u00e9", "ねこ")
        and train_split.labels.tolist() == [0] + [1] * 7
        and test_split.labels.tolist() == [0]
    )
    assert np.abs(train_split.images[1:7].astype(int) - grey).max() <= 3
    assert (
        train_split.images[7, :6].min() > 230 and train_split.images[7, 10:].max() < 25
    )  # the left has become the top
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_cache_is_used_until_a_file_changes(tmp_path, cache):
    paths = class_folders(tmp_path / "data")
    first = open_data(tmp_path / "data").read_train((8, 8))
    (array,) = cache.glob("images/*.npy")
    written = array.stat().st_mtime_ns
    assert (
        open_data(tmp_path / "data").read_train((8, 8)).fingerprint == first.fingerprint
        and array.stat().st_mtime_ns == written
    )
    times = paths[0].stat()
    picture(paths[0], "green")
    os.utime(paths[0], ns=(times.st_atime_ns, times.st_mtime_ns))
    changed = open_data(tmp_path / "data").read_train((8, 8))
    assert changed.images[6, 0, 0, 1] > 150 > first.images[6, 0, 0, 1] and changed.fingerprint != first.fingerprint
    array.unlink()
    array.write_bytes(b"cut off")
    assert open_data(tmp_path / "data").read_train((8, 8)).fingerprint == changed.fingerprint


def test_faults_in_a_folder_are_named(tmp_path):
    paths = class_folders(tmp_path / "train")
    class_folders(tmp_path / "val")
    picture(tmp_path / "val" / "blue" / "0.png")
    with pytest.raises(InputError, match='class "blue" is only in the test split'):
        splits(tmp_path)
    paths[3].write_bytes(paths[3].read_bytes()[:-40])
    with pytest.raises(InputError, match=r"red/3.jpg: is not a readable picture"):
        splits(tmp_path)
    Image.new("1", (13_000, 13_000)).save(paths[3], "PNG")
    with pytest.raises(InputError, match=r"3.jpg: is past the limit"):
        splits(tmp_path)
    (tmp_path / "train" / "empty").mkdir()
    with pytest.raises(InputError, match='class "empty" has no pictures'):
        splits(tmp_path)


def test_classes_may_be_called_train_and_test(tmp_path):
    for name in ("train", "test", "bus"):
        picture(tmp_path / name / "0.png")
    assert open_data(tmp_path).classes == ("bus", "test", "train")


def listing(count):
    return [
        (f"{colour}_{k}.jpg", colour, number) for k in range(count) for number, colour in enumerate(sorted(COLOURS), 1)
    ]


def plain(root):
    class_folders(root, 10)


def tiny_imagenet(root):
    for name, colour, _ in listing(8):
        picture(root / "train" / colour / "images" / name, colour)
    for name, colour, _ in listing(2):
        picture(root / "val" / "images" / name, colour)
    picture(root / "test" / "images" / "0.JPEG")
    (root / "wnids.txt").write_text("red\ngreen\n")
    (root / "val" / "val_annotations.txt").write_text(
        "".join(f"{name}\t{colour}\t0\t0\t9\t9\n" for name, colour, _ in listing(2))
    )


def cub(root):
    for name, colour, _ in listing(10):
        picture(root / "images" / colour / name, colour)
    (root / "images.txt").write_text(
        "".join(f"{k} {colour}/{name}\n" for k, (name, colour, _) in enumerate(listing(10), 1))
    )
    (root / "train_test_split.txt").write_text("".join(f"{k} {int(k > 4)}\r\n" for k in range(1, 21)))


def dogs(root):
    files = [
        picture(root / "Images" / colour / name, colour).relative_to(root / "Images") for name, colour, _ in listing(10)
    ]
    for name, part in (("train", files[4:]), ("test", files[:4])):
        savemat(root / f"{name}_list.mat", {"file_list": np.array([[str(file)] for file in part], object)})


CAR_NAMES = {"class_names": np.array([sorted(COLOURS)], object)}


def cars(root):
    (root / "devkit").mkdir(parents=True)
    savemat(root / "devkit" / "cars_meta.mat", CAR_NAMES)
    for split, count, file in (
        ("train", 8, "devkit/cars_train_annos.mat"),
        ("test", 2, "cars_test_annos_withlabels.mat"),
    ):
        rows = [(n, picture(root / f"cars_{split}" / name, colour).name) for name, colour, n in listing(count)]
        savemat(root / file, {"annotations": np.array([rows], [("class", "O"), ("fname", "O")])})


def cars_in_one_folder(root):
    rows = [
        (f"car_ims/{picture(root / 'car_ims' / name, colour).name}", n, int(k < 4))
        for k, (name, colour, n) in enumerate(listing(10))
    ]
    savemat(
        root / "cars_annos.mat",
        CAR_NAMES | {"annotations": np.array([rows], [("relative_im_path", "O"), ("class", "O"), ("test", "O")])},
    )


def mnist(root):
    root.mkdir()
    for name, count in (("train", 16), ("t10k", 4)):
        labels = (np.arange(count) % 2).astype(np.uint8)
        for kind, array in (
            ("images-idx3", np.tile(30 + 170 * labels[:, None, None], (1, 9, 9))),
            ("labels-idx1", labels),
        ):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (root / f"{name}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


@pytest.mark.parametrize("layout", [plain, tiny_imagenet, cub, dogs, cars, cars_in_one_folder, mnist])
def test_each_layout_trains_from_the_command_line(tmp_path, layout):
    layout(tmp_path / "data")
    for split, count in zip(splits(tmp_path / "data"), (16, 4), strict=True):
        assert len(split) == count and np.array_equal(
            split.images[split.rows, 0, 0, 0] > 100, split.labels[split.rows] == 1
        )
    cli(
        f"train independent --models {TINY} --epochs 8 --batch-size 4 --schedule cosine --data",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
    )
    result = TrainResult.read(tmp_path / "run")
    assert (result.accuracy, result.split) == (1, "holdout" if layout is plain else "test")


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_comes_through_torchvision(tmp_path, cache, monkeypatch, classes):
    """In the published file format. Only the checksums are waived, and without that the pickles stay shut."""
    kind = getattr(torchvision.datasets, f"CIFAR{classes}")
    folder = cache / "downloads" / kind.base_folder
    folder.mkdir(parents=True)
    images = np.random.default_rng(0).integers(0, 256, (classes, 3072), np.uint8)
    for name, _ in kind.train_list + kind.test_list:
        (folder / name).write_bytes(
            pickle.dumps({"data": images, "labels" if classes == 10 else "fine_labels": list(range(classes))})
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
    assert Settings().resolved(data, data.size).augmentation == Augmentation("shift", flip=False)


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


@pytest.mark.parametrize(
    ("side", "models", "asked", "size", "augment"),
    [
        (300, ["resnet32"], None, 32, "shift"),
        (300, ["resnet32", "resnet18"], None, 224, "crop"),
        (100, ["resnet18"], None, 100, "crop"),
        (64, ["resnet18"], None, 64, "shift"),
        (64, ["vit_b_16"], None, 224, "shift"),
        (300, ["resnet32"], 96, 96, "crop"),
    ],
)
def test_image_size_follows_the_data_and_the_models(tmp_path, side, models, asked, size, augment):
    class_folders(tmp_path, 1, (side, side + 30))
    data, settings = open_data(tmp_path), Settings(image_size=asked)
    chosen = settings.size_for(data, [blueprint_for(model) for model in models])
    assert chosen == (size, size) and settings.resolved(data, chosen).augment == augment


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("seg_train", "seg_test"), ("Train Images", "valid")])
def test_split_folders_under_their_usual_names(tmp_path, names):
    class_folders(tmp_path / names[0], 3)
    class_folders(tmp_path / names[1], 1)
    assert open_data(tmp_path).classes == ("green", "red") and [len(split) for split in splits(tmp_path)] == [6, 2]


@pytest.mark.parametrize(
    "folders", [("learn/cat", "learn/dog", "exam/cat", "exam/dog"), ("cat/train", "cat/test", "dog/train", "dog/test")]
)
def test_splits_are_never_taken_for_classes(tmp_path, folders):
    for folder in folders:
        picture(tmp_path / folder / "0.png")
    with pytest.raises(InputError, match="unclear which level names the classes"):
        open_data(tmp_path)


@pytest.mark.parametrize(("value", "dtype"), [(0.5, np.float32), (200, np.int32), (4000, np.uint16)])
def test_pictures_of_unknown_scale_are_refused(tmp_path, value, dtype):
    class_folders(tmp_path, 5)
    Image.fromarray(np.full((16, 16), value, dtype)).save(tmp_path / "red" / "scan.tif")
    with pytest.raises(InputError, match=r"scan.tif: .*save it with 8 bits"):
        splits(tmp_path)


def test_a_run_may_lie_inside_its_data_folder(tmp_path, monkeypatch):
    class_folders(tmp_path)
    monkeypatch.chdir(tmp_path)
    first, second = (cli(f"train independent --models {TINY} --data . --epochs 1 --batch-size 4") for _ in range(2))
    assert first.endswith(second)
