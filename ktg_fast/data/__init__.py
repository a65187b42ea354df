"""Data sets, and the batches that are cut from them on the device."""

from .augment import Augmentation
from .dataset import Split
from .feed import Batch, DeviceImages, Feed, Fill
from .sources import Data, DataLike, open_data, register_data

__all__ = [
    "Augmentation",
    "Batch",
    "Data",
    "DataLike",
    "DeviceImages",
    "Feed",
    "Fill",
    "Split",
    "open_data",
    "register_data",
]
