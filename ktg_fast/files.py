"""Stored files: atomic writes, format versions and content digests."""

import glob
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from .errors import InputError, StorageError

FORMAT = 2
PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    return Path(os.environ.get("KTG_FAST_CACHE") or platformdirs.user_cache_dir("ktg_fast"))


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Report a failed write, such as on a full disk, by the name of the file."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}. Nothing saved earlier is lost; "
            "mend that and run the same command again"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only once it is whole and on disk."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def remove_scratch(path: Path) -> None:
    """Delete what killed writers of `path` left behind. The caller must be its only writer."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        scratch.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def check_format(version: object, place: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{place}: has no format version, so ktg_fast did not write it")
    if version > FORMAT:
        raise InputError(f"{place}: has format {version}, and this ktg_fast reads up to {FORMAT}; upgrade ktg_fast")


def write_record(path: Path, record: dict[str, Any], compact: bool = False) -> None:
    write_file(path, json.dumps({"format": FORMAT, **record}, indent=None if compact else 1, ensure_ascii=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error})") from error
    check_format(record.get("format") if isinstance(record, dict) else None, path)
    return record


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]
