"""A comparison's statistics, from its runs' stored results."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..files import read_record
from ..jobs import DIVERGED, RESULT, read_job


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
    """Last-epoch accuracy on `split`. `gains[a][b]` is a's accuracy less b's, paired by seed.

    A graph has `failed` if a run diverged, or did no better than always naming the commonest class. It is never
    said to be better or worse than another. One that diverged counts as guessing in `accuracy`, and is in no gain.
    """

    folder: Path
    split: str
    seeds: list[int]
    accuracy: dict[str, Estimate]
    gains: dict[str, dict[str, Estimate]]
    diverged: list[str]
    failed: dict[str, str]  # for each such graph, what happened in which seeds

    @classmethod
    def read(cls, folder: Path) -> "Comparison | None":
        """From the seeds that every graph has finished, or None while those are fewer than two."""
        job = read_job(folder, "compare")
        names, first = list(job["graphs"]), job["identity"]["settings"]["seed"]
        seeds: list[int] = []
        while all(has_ended(run_folder(folder, name, first + len(seeds))) for name in names):
            seeds.append(first + len(seeds))
        if len(seeds) < 2:
            return None
        values: dict[str, list[float]] = {name: [] for name in names}
        diverged, unmeasured, faults = [], set(), defaultdict[str, list[str]](list)
        for name, seed in itertools.product(names, seeds):
            run = run_folder(folder, name, seed)
            finished = (run / RESULT).exists()
            values[name].append(read_record(run / (RESULT if finished else DIVERGED))["accuracy"])
            if not finished:
                diverged.append(f"{name}, seed {seed}")
                unmeasured.add(name)
            if not finished or values[name][-1] <= job.get("guessing", 0):
                faults[name].append(f"seed {seed} {'only guesses' if finished else 'diverged'}")
        gains: dict[str, dict[str, Estimate]] = {a: {} for a in names[: min(job["given"], len(names) - 1)]}
        for a, b in itertools.combinations(names, 2):
            gain = Estimate.of([x - y for x, y in zip(values[a], values[b], strict=True)])
            if a in gains and not {a, b} & unmeasured and (gain.within_noise or not {a, b} & faults.keys()):
                gains[a][b] = gain
        accuracy = {name: Estimate.of(own) for name, own in values.items()}
        failed = {name: ", ".join(own) for name, own in faults.items()}
        return cls(folder, job["split"], seeds, accuracy, gains, diverged, failed)


def has_ended(run: Path) -> bool:
    return (run / RESULT).exists() or (run / DIVERGED).exists()


def run_folder(folder: Path, name: str, seed: int) -> Path:
    return folder / "runs" / name / f"seed{seed}"
