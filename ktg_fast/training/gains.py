"""A comparison's statistics, from its runs' stored results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..jobs import RESULT, read_job
from .records import TrainResult


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, and the half-width of its 95% Student's t interval."""

    values: list[float]
    mean: float
    interval: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        from scipy.special import stdtrit

        spread = statistics.stdev(values) / math.sqrt(len(values))
        return cls(list(values), statistics.fmean(values), float(stdtrit(len(values) - 1, 0.975)) * spread)

    @property
    def within_noise(self) -> bool:
        return abs(self.mean) <= self.interval


@dataclass(frozen=True)
class Comparison:
    """Last-epoch accuracy on `split`. `gains[a][b]` is a's accuracy less b's, paired by seed."""

    folder: Path
    split: str
    seeds: list[int]
    accuracy: dict[str, Estimate]
    gains: dict[str, dict[str, Estimate]]

    @classmethod
    def read(cls, folder: Path) -> "Comparison | None":
        """From the seeds that every graph has finished, or None while those are fewer than two."""
        job = read_job(folder, "compare")
        names, first = list(job["graphs"]), job["identity"]["settings"]["seed"]
        seeds: list[int] = []
        while all((run_folder(folder, name, first + len(seeds)) / RESULT).exists() for name in names):
            seeds.append(first + len(seeds))
        if len(seeds) < 2:
            return None
        runs = {name: [TrainResult.read(run_folder(folder, name, seed)) for seed in seeds] for name in names}
        values = {name: [run.accuracy for run in results] for name, results in runs.items()}
        gains = {
            a: {b: Estimate.of([x - y for x, y in zip(values[a], values[b], strict=True)]) for b in names[i + 1 :]}
            for i, a in enumerate(names[: min(job["given"], len(names) - 1)])
        }
        return cls(folder, runs[names[0]][0].split, seeds, {n: Estimate.of(v) for n, v in values.items()}, gains)


def run_folder(folder: Path, name: str, seed: int) -> Path:
    return folder / "runs" / name / f"seed{seed}"
