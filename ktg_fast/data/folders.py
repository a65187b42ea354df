"""Folders of pictures: a folder for each class, or one of the published fine-grained layouts."""

import logging
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from ..jobs import JOB
from .cache import decoded
from .dataset import Data, Reader, Size, Split
from .layouts import LAYOUTS, Listing, children
from .pictures import SUFFIXES, is_hidden, opened, pictures_under

log = logging.getLogger(__name__)
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation", "eval")


def _class_folders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_hidden(entry.name))


def _named(root: Path, words: tuple[str, ...]) -> list[Path]:
    """The folders with one of `words` in their name, such as training_set or seg_train, in the order of `words`."""
    found = (path for word in words for path in _class_folders(root) if word in re.split(r"[-_ .]", path.name.lower()))
    return list(dict.fromkeys(found))


def _check_not_splits(root: Path) -> None:
    """Folders that all hold the same subfolders are splits with odd names, or classes that each hold splits."""
    inner = [{entry.name for entry in _class_folders(folder)} for folder in _class_folders(root)]
    if len(inner) > 1 and len(shared := set.intersection(*inner)) > 1:
        raise InputError(
            f"{root}: every folder holds {' and '.join(sorted(shared)[:2])}, so it is unclear which level names the "
            "classes; arrange it as train/CLASS and test/CLASS, or as CLASS/pictures"
        )


def _by_class(folder: Path) -> Listing:
    listing: Listing = []
    for entry in _class_folders(folder):
        if not (pictures := pictures_under(entry)) and not any(entry.rglob(JOB)):  # a job's folder is no class
            raise InputError(f'{entry}: class "{entry.name}" has no pictures; add some, or remove the folder')
        listing += [(path, entry.name) for path in pictures]
    loose = [path for path in children(folder).values() if path.suffix.lower() in SUFFIXES and path.is_file()]
    if loose and listing:
        log.warning("%s: %d pictures lie outside every class folder and are left out", folder, len(loose))
    if not listing:
        raise InputError(f"{folder}: has no class folders; put each class's pictures in a folder named after it")
    return listing


def _plain_layout(root: Path) -> tuple[Listing, Callable[[], Listing] | None]:
    # A class can be called "train", next to "car" and "bus". A split holds folders.
    trains = [folder for folder in _named(root, _TRAIN) if _class_folders(folder)]
    tests = [folder for folder in _named(root, _TEST) if folder not in trains]
    if len(trains) > 1:
        raise InputError(f"{root}: both {trains[0].name} and {trains[1].name} look like the training split; keep one")
    if not trains:
        if nested := [folder for folder in tests if _class_folders(folder)]:
            raise InputError(f"{root}: has a {nested[0].name} folder but no train folder; add one")
        _check_not_splits(root)
        return _by_class(root), None
    labelled = [folder for folder in tests if _class_folders(folder)]
    for unused in (folder for folder in tests if folder not in labelled[:1]):
        log.warning(
            "%s is not used: %s", unused, "another test split exists" if unused in labelled else "it has no classes"
        )
    return _by_class(trains[0]), (lambda: _by_class(labelled[0])) if labelled else None


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


@contextmanager
def _listing(root: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{root}: the data set is incomplete or damaged: {error}") from error


def data_from_folder(root: Path) -> Data:
    layout = next((layout for marker, layout in LAYOUTS.items() if marker in children(root)), _plain_layout)
    with _listing(root):
        train, list_test = layout(root)
    classes = sorted({_composed(name) for _, name in train}, key=lambda name: (len(name) * name.isdecimal(), name))
    index = {name: number for number, name in enumerate(classes)}

    def reader(which: str, listing: Callable[[], Listing]) -> Reader:
        def read(size: Size) -> Split:
            with _listing(root):
                pictures = listing()
            for path, name in pictures:
                if _composed(name) not in index:
                    raise InputError(
                        f'{path.parent}: class "{name}" is only in the test split; add it to the training split'
                    )
            labels = [index[_composed(name)] for _, name in pictures]
            return decoded([path for path, _ in pictures], labels, size, 3, f"{root.resolve()}:{which}")

        return read

    sides = []
    for path, _ in train[:: max(1, len(train) // 64)]:
        with opened(path) as picture:
            sides.append(min(picture.size))
    side = statistics.median_low(sides or [0])
    read_test = reader("test", list_test) if list_test else None
    return Data(str(root), tuple(classes), (side, side), 3, True, True, reader("train", lambda: train), read_test)
