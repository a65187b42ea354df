"""The published layouts of the papers' data sets. Each gives the training pictures, and a way to list the test ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .pictures import is_hidden, pictures_under

Listing = list[tuple[Path, str]]  # a picture and its class's name
Listings = tuple[Listing, Callable[[], Listing] | None]


def children(folder: Path) -> dict[str, Path]:
    """A folder's entries by their lower-case names."""
    return {entry.name.lower(): entry for entry in sorted(folder.iterdir()) if not is_hidden(entry.name)}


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


def _tiny_imagenet(root: Path) -> Listings:
    """Its test pictures have no labels, so its validation split is the test split."""

    def test() -> Listing:
        rows = _columns(root / "val" / "val_annotations.txt")
        found = {path.name: path for path in pictures_under(root / "val")}
        return [(found[name], rest.split()[0]) for name, rest in rows]

    classes = [row[0] for row in _columns(root / "wnids.txt")]
    return [(path, name) for name in classes for path in pictures_under(root / "train" / name)], test


def _cub(root: Path) -> Listings:
    in_training = {number: flag.strip() == "1" for number, flag in _columns(root / "train_test_split.txt")}
    files = [(in_training[number], Path(name.strip())) for number, name in _columns(root / "images.txt")]

    def listing(training: bool) -> Listing:
        return [(root / "images" / path, path.parts[0]) for flag, path in files if flag == training]

    return listing(True), lambda: listing(False)


def _dogs(root: Path) -> Listings:
    lists, images = children(root).get("lists", root), children(root).get("images", root / "Images")

    def listing(name: str) -> Listing:
        return [(images / str(file), Path(str(file)).parts[0]) for file in _matlab(lists / name)["file_list"]]

    return listing("train_list.mat"), lambda: listing("test_list.mat")


def _cars(root: Path) -> Listings:
    names = _matlab(root / "devkit" / "cars_meta.mat")["class_names"]

    def listing(folder: str, file: Path) -> Listing:
        return [
            (root / folder / str(row["fname"]), str(names[row["class"] - 1])) for row in _matlab(file)["annotations"]
        ]

    labelled = "cars_test_annos_withlabels.mat"
    answers = next((path for path in (root / labelled, root / "devkit" / labelled) if path.exists()), None)
    train = listing("cars_train", root / "devkit" / "cars_train_annos.mat")
    return train, (lambda: listing("cars_test", answers)) if answers else None


def _cars_in_one_folder(root: Path) -> Listings:
    annotations = _matlab(root / "cars_annos.mat")
    names, rows = annotations["class_names"], annotations["annotations"]

    def listing(test: bool) -> Listing:
        return [
            (root / str(r["relative_im_path"]), str(names[r["class"] - 1])) for r in rows if bool(r["test"]) == test
        ]

    return listing(False), lambda: listing(True)


# By an entry that only that layout has.
LAYOUTS: dict[str, Callable[[Path], Listings]] = {
    "wnids.txt": _tiny_imagenet,
    "train_test_split.txt": _cub,
    "train_list.mat": _dogs,
    "lists": _dogs,
    "devkit": _cars,
    "cars_annos.mat": _cars_in_one_folder,
}
