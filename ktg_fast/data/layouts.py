"""The published layouts of the papers' data sets, wherever in a folder they were unpacked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .tree import Folder, Layout, Listing


def _columns(path: Path) -> list[list[str]]:
    return [line.split(maxsplit=1) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _matlab(path: Path) -> Any:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        with path.open("rb") as file:
            return loadmat(file, squeeze_me=True)
    except MatReadError as error:
        raise ValueError(f"{path}: {error}") from error


def _beside(root: Folder, file: str, folder: str) -> Folder | None:
    """The outermost folder that holds both."""
    return next((f for f in root.descendants if file in f.files and f.child(folder)), None)


def _file(root: Folder, name: str) -> Path | None:
    return next((folder.files[name] for folder in root.descendants if name in folder.files), None)


def _folder(root: Folder, name: str) -> Folder | None:
    """Kaggle's copies repeat a folder's name, as in cars_train/cars_train."""
    found = next((f for f in root.descendants[1:] if f.name.lower() == name and f.pictures), None)
    while found and not found.loose and (inner := found.child(name)):
        found = inner
    return found


def _unused(folder: Folder | None, reason: str) -> dict[str, list[Path]]:
    return {f"{folder.name} ({reason})": folder.pictures} if folder else {}


def _tiny_imagenet(root: Folder) -> Layout | None:
    """Its test pictures have no labels, so its validation split is the test split."""
    if not (home := _beside(root, "wnids.txt", "train")):
        return None
    train, val = (home.child(name) or Folder(home.path / name) for name in ("train", "val"))
    classes = {folder.name: folder.pictures for folder in train.folders}
    found = {path.name: path for path in val.pictures}
    splits = {
        "train": [(path, row[0]) for row in _columns(home.files["wnids.txt"]) for path in classes[row[0]]],
        "val": [(found[name], rest.split()[0]) for name, rest in _columns(val.path / "val_annotations.txt")],
    }
    return Layout(splits, _unused(home.child("test"), "no labels"))


def _cub(root: Folder) -> Layout | None:
    if not (home := _beside(root, "train_test_split.txt", "images")) or not (images := _folder(home, "images")):
        return None
    in_training = {number: flag.strip() == "1" for number, flag in _columns(home.files["train_test_split.txt"])}
    files = [(in_training[number], Path(name.strip())) for number, name in _columns(home.path / "images.txt")]

    def listing(training: bool) -> Listing:
        return [(images.path / path, path.parts[0]) for flag, path in files if flag == training]

    return Layout({"train": listing(True), "test": listing(False)}, _unused(_folder(root, "segmentations"), "masks"))


def _dogs(root: Folder) -> Layout | None:
    if not (train := _file(root, "train_list.mat")) or not (images := _folder(root, "images")):
        return None

    def listing(file: Path) -> Listing:
        return [(images.path / str(name), Path(str(name)).parts[0]) for name in _matlab(file)["file_list"]]

    return Layout({"train": listing(train), "test": listing(train.with_name("test_list.mat"))})


def _cars(root: Folder) -> Layout | None:
    if not (meta := _file(root, "cars_meta.mat")) or not (train := _folder(root, "cars_train")):
        return None
    names = _matlab(meta)["class_names"]

    def listing(folder: Folder, file: Path) -> Listing:
        return [(folder.path / str(row["fname"]), str(names[row["class"] - 1])) for row in _matlab(file)["annotations"]]

    splits = {"train": listing(train, meta.with_name("cars_train_annos.mat"))}
    unused, test = _unused(_folder(root, "car_ims"), "a second copy"), _folder(root, "cars_test")
    if test and (answers := _file(root, "cars_test_annos_withlabels.mat")):
        return Layout(splits | {"test": listing(test, answers)}, unused)
    return Layout(splits, unused | _unused(test, "no labels"))


def _cars_in_one_folder(root: Folder) -> Layout | None:
    if not (file := _file(root, "cars_annos.mat")):
        return None
    if not (images := _folder(root, "car_ims")):
        if _folder(root, "cars_train"):
            raise ValueError(f"{file.name} labels car_ims, which is missing; cars_train needs the devkit folder")
        return None
    annotations = _matlab(file)
    names, rows = annotations["class_names"], annotations["annotations"]

    def listing(test: bool) -> Listing:
        chosen = (row for row in rows if bool(row["test"]) == test)
        return [(images.path / Path(str(r["relative_im_path"])).name, str(names[r["class"] - 1])) for r in chosen]

    return Layout({"train": listing(False), "test": listing(True)})


# Each gives None for a folder that is not of its kind.
PUBLISHED: list[Callable[[Folder], Layout | None]] = [_tiny_imagenet, _cub, _dogs, _cars, _cars_in_one_folder]
