"""Pictures are decoded once, in parallel, into a memory-mapped file."""

import io
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import InputError
from ..files import cache_folder, digest, file_digest, read_record, remove_scratch, replacing, storing, write_record
from ..hardware import core_count
from ..jobs import holding, lock_in
from .dataset import Size, Split, printable
from .pictures import read_keyed_picture

log = logging.getLogger(__name__)
_CHUNK = 256


def write_images(
    file: IO[bytes], read: Callable[[int], tuple[np.ndarray, int]], shape: tuple[int, ...], workers: int
) -> list[int]:
    """Write an .npy file, and return the images' keys. Plain writes report a full disk; a memory map would crash."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    file.write(header.getvalue())
    keys = []
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, shape[0], _CHUNK):
            for image, key in pool.map(read, range(start, min(start + _CHUNK, shape[0]))):
                file.write(image.tobytes())
                keys.append(key)
    return keys


def _stamp(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{printable(path)}: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def decoded(paths: Sequence[Path], labels: Sequence[int], size: Size, channels: int, owner: str) -> Split:
    """The pictures at one size. `owner` names the split, so that its changed files replace its old cache."""
    stem = cache_folder() / "images" / digest(owner, size, channels)
    array, record = stem.with_suffix(".npy"), stem.with_suffix(".json")
    files = digest([(str(path), _stamp(path)) for path in paths])
    shape = len(paths), *size, channels
    with storing(array):
        stem.parent.mkdir(parents=True, exist_ok=True)
        with holding(lock_in(stem.parent, f"{stem.name}.lock")):
            try:
                known = read_record(record)
                fresh = known["files"] == files and known["array"] == list(_stamp(array)[:2]) and "keys" in known
            except InputError:
                fresh = False
            if not fresh:
                log.info("decoding %s pictures at %d×%d", f"{len(paths):,}", *size)
                remove_scratch(array)
                with replacing(array) as scratch, scratch.open("wb") as file:
                    keys = write_images(
                        file, lambda i: read_keyed_picture(paths[i], size, channels), shape, core_count()
                    )
                known = {"files": files, "array": _stamp(array)[:2], "digest": file_digest(array), "keys": keys}
                write_record(record, known, compact=True)
            images = np.load(array, mmap_mode="c")
            return Split.whole(images, np.array(labels), known["digest"], np.array(known["keys"], np.uint64))
