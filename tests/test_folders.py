"""Folders of pictures, as people really have them and in the published layouts."""

import gzip
import os

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from ktg_fast import InputError, Settings, TrainResult, open_data
from ktg_fast.models import blueprint_for

from .parts import COLOURS, TINY, class_folders, cli, picture, splits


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
            ("images-idx3", np.tile(count + 170 * labels[:, None, None], (1, 9, 9))),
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
    assert chosen == (size, size) and settings.with_augmentation(data, chosen).augment == augment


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
