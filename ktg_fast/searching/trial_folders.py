"""The folders under trials/: a checkpoint for each running trial, and a finished run for each leader."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path


class TrialFolders:
    def __init__(self, search: Path) -> None:
        self._root = search / "trials"

    def of(self, number: int, rerun: int | None = None) -> Path:
        return self._root / (str(number) if rerun is None else f"{number}-rerun{rerun}")

    def remove(self, number: int, rerun: int | None = None) -> None:
        shutil.rmtree(self.of(number, rerun), ignore_errors=True)

    def keep_only(self, numbers: Iterable[int]) -> None:
        """Delete what killed workers left, and nothing of the user's."""
        kept = set(map(self.of, numbers))
        for folder in self._root.glob("*"):
            if folder not in kept and re.fullmatch(r"\d+(-rerun\d+)?", folder.name):
                shutil.rmtree(folder, ignore_errors=True)
