"""From a name, a path or an object to a data set."""

import contextlib
import gzip
import io
import logging
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from torch.utils.data import Dataset

from ..errors import InputError, first_line, unknown
from ..files import PathLike, cache_folder, storing
from .arrays import data_from_arrays, data_from_npz
from .dataset import Data
from .folders import data_from_folder
from .layouts import children

log = logging.getLogger(__name__)
DataLike = PathLike | Data | Dataset | tuple[Dataset, Dataset]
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


def _from_torchvision(kind: str, flip: bool, root: Path | None = None) -> Data:
    import torchvision.datasets

    def load(train: bool) -> Dataset:
        try:
            if root is not None:
                return getattr(torchvision.datasets, kind)(root, train=train)
            folder = cache_folder() / "downloads"
            with storing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{kind}.lock"), contextlib.redirect_stderr(io.StringIO()):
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
    named = {name.removesuffix(".gz").replace(".idx", "-idx"): path for name, path in children(folder).items()}
    return {key: named[name] for key, name in _IDX_FILES.items() if name in named}


def _from_idx(folder: Path, flip: bool) -> Data:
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
        return replace(_from_idx(_DEBIAN_FASHION, flip=True), classes=_FASHION_CLASSES)
    return _from_torchvision("FashionMNIST", flip=True)


register_data("digits", _digits)
register_data("cifar10", lambda: _from_torchvision("CIFAR10", flip=True))
register_data("cifar100", lambda: _from_torchvision("CIFAR100", flip=True))
register_data("mnist", lambda: _from_torchvision("MNIST", flip=False))
register_data("fashion-mnist", _fashion_mnist)


def _from_folder(folder: Path) -> Data:
    # CIFAR's files are pickles. torchvision opens them only if their checksums are the published ones.
    for kind, name in (("CIFAR10", "cifar-10-batches-py"), ("CIFAR100", "cifar-100-python")):
        if folder.name == name or (folder / name).is_dir():
            return _from_torchvision(kind, flip=True, root=folder.parent if folder.name == name else folder)
    return _from_idx(folder, flip=False) if _idx_files(folder) else data_from_folder(folder)


def open_data(source: DataLike) -> Data:
    if isinstance(source, Data):
        return source
    if isinstance(source, tuple):
        return Data.from_datasets(*source)
    if isinstance(source, Dataset):
        return Data.from_datasets(source)
    path = Path(source).expanduser()
    spelled = {name.lower().replace("-", "").replace("_", ""): name for name in DATA_SETS}
    name = spelled.get(str(source).lower().replace("-", "").replace("_", ""))
    if name and isinstance(source, str):
        if path.exists():
            log.warning('"%s" means the built-in data set; write ./%s for the path of that name', source, source)
        return replace(DATA_SETS[name](), name=name)
    if path.is_dir():
        return replace(_from_folder(path.resolve()), name=str(path.resolve()))
    if path.is_file():
        return replace(data_from_npz(path), name=str(path.resolve()))
    raise InputError(unknown("file, folder or data set", source, DATA_SETS))
