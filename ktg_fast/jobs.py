"""An output folder holds one job, which is never mixed with another or written over."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from . import __version__
from .errors import InputError, StorageError
from .files import read_record, storing, write_record

JOB = "job.json"
RESULT = "result.json"
DIVERGED = "diverged.json"
_OURS = (
    *(RESULT, "graph.yaml", "settings.yaml", "best.yaml", "metrics.jsonl", "standings.json", "study.journal"),
    *("checkpoint.safetensors", "checkpoint.previous.safetensors", "samples.safetensors", DIVERGED),
    *("weights", "stages", "trials", "runs"),
)


def lock_in(folder: Path, name: str = ".lock") -> FileLock:
    """An OS lock, which dies with its process."""
    with storing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    # The soft lock is a marker file, which outlives its process and which another host cannot take over.
    return FileLock(folder / name, thread_local=False, poll_interval=0.005, fallback_to_soft=False)


def acquired(lock: FileLock, blocking: bool = False) -> bool:
    with storing(path := Path(lock.lock_file)):
        try:
            lock.acquire(blocking=blocking)
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise StorageError(
                f"{path.parent}: its file system cannot lock files ({error.strerror}); mount it with flock, "
                "or put --out and KTG_FAST_CACHE on another"
            ) from error
    return True


def is_held(path: Path) -> bool:
    """Whether a living process holds the lock at `path`."""
    if not path.exists():
        return False
    if free := acquired(lock := lock_in(path.parent, path.name)):
        lock.release()
    return not free


@contextmanager
def holding(lock: FileLock) -> Iterator[None]:
    """Wait for the lock."""
    acquired(lock, blocking=True)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    lock = lock_in(folder)
    if not acquired(lock):
        raise InputError(f"{folder}: another process is training here; wait for it, or choose another --out")
    try:
        yield
    finally:
        lock.release()


def _differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{place}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and old and isinstance(old[0], dict):
        for number, pair in enumerate(zip(old, new, strict=True), 1):
            yield from _differences(*pair, f"{place}.{number}")
    elif old != new and place.startswith("data."):
        yield f"the data differs ({place[5:]})"
    elif old != new:
        yield f"{place} was {_brief(old)}, and is now {_brief(new)}"


def _brief(value: Any) -> str:
    if value and (isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict))):
        return "present" if isinstance(value, dict) else f"{len(value)} items"
    return "absent" if value is None else json.dumps(value, ensure_ascii=False)[:80]


def record_job(folder: Path, kind: str, identity: dict[str, Any], metadata: dict[str, Any]) -> None:
    write_record(folder / JOB, {"kind": kind, "version": __version__, "identity": identity, **metadata})


def enter(folder: Path, kind: str, identity: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Record the job in a new folder, or check that it is the one recorded. Call it under the folder's lock."""
    if not (folder / JOB).exists():
        if taken := [name for name in _OURS if (folder / name).exists()]:
            raise InputError(f"{folder}: holds {taken[0]}, which this job would write over; choose another --out")
        record_job(folder, kind, identity, metadata)
        return
    job = read_record(folder / JOB)
    if job["kind"] != kind:
        raise InputError(f"{folder}: holds a {job['kind']} job, not a {kind} job; choose another --out")
    if found := list(_differences(job["identity"], json.loads(json.dumps(identity)))):
        asked = tuple(f"settings.{key} " for key in {*job.get("asked", ()), *metadata.get("asked", ())})
        found.sort(key=lambda line: line.startswith("settings.") and not line.startswith(asked))  # derived ones last
        more = f"; and {len(found) - 3} more" if len(found) > 3 else ""
        raise InputError(f"{folder}: holds another job: {'; '.join(found[:3])}{more}. Choose another --out")


def read_job(folder: Path, *kinds: str) -> dict[str, Any]:
    if not (folder / JOB).is_file():
        raise InputError(f"{folder}: holds no ktg-fast job; give the folder that was passed as --out")
    job = read_record(folder / JOB)
    if kinds and job["kind"] not in kinds:
        raise InputError(f"{folder}: holds a {job['kind']} job, and this needs a {' or '.join(kinds)} job")
    return job


def divergence(folder: Path) -> str | None:
    """Why the run in `folder` ended without a result, if it diverged."""
    return read_record(folder / DIVERGED)["reason"] if (folder / DIVERGED).exists() else None
