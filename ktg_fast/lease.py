"""Who is still working. A worker holds an OS lock, which its death frees at once, and renews a file's time."""

import threading
import uuid
from contextlib import suppress
from pathlib import Path

from .files import storing
from .jobs import acquired, is_held, lock_in

LEASE = 120.0  # seconds of silence after which a worker's work goes to others


def anyone_alive(folder: Path) -> bool:
    return any(map(is_held, folder.glob("workers/*.lock")))


class Lease:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.worker, self._folder, self._seconds = uuid.uuid4().hex[:12], folder / "workers", seconds
        self._lock = lock_in(self._folder, f"{self.worker}.lock")
        acquired(self._lock, blocking=True)  # another may be looking at it
        with storing(self._folder):
            self._beat(self.worker).touch()
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="ktg-lease", daemon=True)
        self._renewer.start()

    def _beat(self, worker: str) -> Path:
        return self._folder / f"{worker}.beat"

    def _renew(self) -> None:
        while not self._ended.wait(self._seconds / 12):
            with suppress(OSError):
                self._beat(self.worker).touch()

    def is_working(self, worker: str) -> bool:
        if worker == self.worker:
            return True
        if not worker.isalnum() or not self._beat(worker).exists():
            return False
        if not is_held(self._folder / f"{worker}.lock"):
            self._forget(worker)
            return False
        try:  # two files' times, so that the machines' clocks need not agree
            return self._beat(self.worker).stat().st_mtime - self._beat(worker).stat().st_mtime < self._seconds
        except FileNotFoundError:
            return False

    def _forget(self, worker: str) -> None:
        for suffix in (".beat", ".lock"):
            (self._folder / f"{worker}{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        self._ended.set()
        self._renewer.join()
        self._lock.release()
        self._forget(self.worker)
