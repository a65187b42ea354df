"""From a name, a path or an object to a data set."""

import contextlib
import gzip
import io
import logging
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ..errors import InputError, first_line, unknown
from ..files import PathLike, cache_folder, storing
from ..jobs import holding, lock_in
from .arrays import data_from_arrays, data_from_npz
from .dataset import Contents, printable
from .folders import data_from_folder
from .torch_datasets import data_from_datasets

log = logging.getLogger(__name__)


class Data(Contents):
    """A data set: class names, and splits that are read only when asked for."""

    @staticmethod
    def from_arrays(
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        *,
        classes: Any = None,
        flip: bool | None = None,
    ) -> "Data":
        """Images and labels in any of the forms that an .npz file may hold."""
        given = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test, "classes": classes}
        arrays = {key: np.asarray(value) for key, value in given.items() if value is not None}
        return _named(data_from_arrays("arrays", arrays.__getitem__, set(arrays), flip))

    @staticmethod
    def from_datasets(
        train: Any, test: Any = None, *, validation: Any = None, classes: Any = None, flip: bool | None = None
    ) -> "Data":
        """torch Datasets of (image, label), or of dicts of those. Random transforms are refused."""
        return _named(data_from_datasets(train, test, validation, classes, flip))


def _named(contents: Contents, name: str | None = None) -> Data:
    return replace(Data(**vars(contents)), name=name or contents.name)


DataLike = PathLike | Data | Dataset | Sequence[Dataset]
DATA_SETS: dict[str, Callable[[], Data]] = {}
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
_IDX_FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def register_data(name: str, load: Callable[[], Data]) -> None:
    DATA_SETS[name] = load


def _digits() -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, test = digits.images / 16, np.arange(len(digits.target)) % 5 == 0
    return Data.from_arrays(images[~test], digits.target[~test], images[test], digits.target[test], flip=False)


def _from_torchvision(kind: str, flip: bool, root: Path | None = None) -> Contents:
    import torchvision.datasets

    def load(train: bool) -> Dataset:
        try:
            if root is not None:
                return getattr(torchvision.datasets, kind)(root, train=train)
            folder = cache_folder() / "downloads"
            with storing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            with holding(lock_in(folder, f"{kind}.lock")), contextlib.redirect_stderr(io.StringIO()):
                return getattr(torchvision.datasets, kind)(folder, train=train, download=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{kind}: cannot be {'read' if root else 'downloaded'} ({first_line(error)}); "
                "pass the folder of an unpacked original copy as --data"
            ) from error

    train = load(True)

    def read(key: str) -> np.ndarray:
        dataset = load(False) if key.endswith("test") else train
        return np.asarray(getattr(dataset, {"x": "data", "y": "targets", "c": "classes"}[key[0]]))

    return data_from_arrays(kind, read, {*_IDX_FILES, "classes"}, flip)


def _idx_files(folder: Path) -> dict[str, Path]:
    named = {path.name.lower().removesuffix(".gz").replace(".idx", "-idx"): path for path in sorted(folder.iterdir())}
    return {key: named[name] for key, name in _IDX_FILES.items() if name in named}


def _from_idx(folder: Path, flip: bool) -> Contents:
    files = _idx_files(folder)

    def read(key: str) -> np.ndarray:
        try:
            content = files[key].read_bytes()
            content = gzip.decompress(content) if files[key].suffix.lower() == ".gz" else content
            shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
            return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
        except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
            raise InputError(f"{files[key]}: is not a whole IDX file ({first_line(error)})") from error

    return data_from_arrays(str(folder), read, set(files), flip)


def _fashion_mnist() -> Data:
    if _DEBIAN_FASHION.is_dir():
        return _named(replace(_from_idx(_DEBIAN_FASHION, flip=True), classes=_FASHION_CLASSES))
    return _named(_from_torchvision("FashionMNIST", flip=True))


register_data("digits", _digits)
register_data("cifar10", lambda: _named(_from_torchvision("CIFAR10", flip=True)))
register_data("cifar100", lambda: _named(_from_torchvision("CIFAR100", flip=True)))
register_data("mnist", lambda: _named(_from_torchvision("MNIST", flip=False)))
register_data("fashion-mnist", _fashion_mnist)


def _from_folder(folder: Path) -> Contents:
    # CIFAR's files are pickles. torchvision opens them only if their checksums are the published ones.
    for kind, name in (("CIFAR10", "cifar-10-batches-py"), ("CIFAR100", "cifar-100-python")):
        if folder.name == name or (folder / name).is_dir():
            return _from_torchvision(kind, flip=True, root=folder.parent if folder.name == name else folder)
    return _from_idx(folder, flip=False) if _idx_files(folder) else data_from_folder(folder)


def _from_objects(source: Any) -> Data:
    if isinstance(source, list) and not (source and all(isinstance(part, Dataset) for part in source)):
        return Data.from_datasets(source)  # of images and labels
    parts = source if isinstance(source, tuple | list) else [source]
    if len(parts) == 3:
        return Data.from_datasets(parts[0], parts[2], validation=parts[1])
    if len(parts) not in (1, 2):
        raise InputError(f"the data has {len(parts)} parts; give (train, test) or (train, validation, test)")
    return Data.from_datasets(*parts)


def open_data(source: DataLike) -> Data:
    if isinstance(source, Data):
        return source
    if not isinstance(source, str | os.PathLike):
        return _from_objects(source)
    path = Path(source).expanduser()
    spelled = {name.lower().replace("-", "").replace("_", ""): name for name in DATA_SETS}
    name = spelled.get(str(source).lower().replace("-", "").replace("_", ""))
    if name and isinstance(source, str):
        if path.exists():
            log.warning('"%s" means the built-in data set; write ./%s for the path of that name', source, source)
        return replace(DATA_SETS[name](), name=name)
    if path.is_dir():
        return _named(_from_folder(path.resolve()), str(path.resolve()))
    if path.is_file():
        return _named(data_from_npz(path), str(path.resolve()))
    raise InputError(unknown("file, folder or data set", printable(source), DATA_SETS))
