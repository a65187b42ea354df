"""Data sets, and the batches that are cut from them on the device."""

from .augment import Augmentation
from .dataset import Split
from .feed import DeviceImages, Feed
from .sources import Data, DataLike, open_data, register_data

__all__ = ["Augmentation", "Data", "DataLike", "DeviceImages", "Feed", "Split", "open_data", "register_data"]
