"""A run's stored result and metrics. Reading them needs no torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import FORMAT, check_format, read_record, storing, write_file
from ..jobs import RESULT, divergence, read_job
from .events import Epoch

METRICS = "metrics.jsonl"
SAMPLES = "samples.safetensors"


@dataclass(frozen=True)
class TrainResult:
    """Accuracies are fractions, at the last epoch, on `split`."""

    folder: Path
    target: str
    accuracy: float
    split: str
    nodes: dict[str, dict[str, Any]]  # each node's accuracy, model, and whether it was frozen
    ensemble: dict[str, Any] | None  # its accuracy, members and how they are combined
    disagreement: list[list[float]]  # the share of images on which two nodes name different classes
    epochs: int
    seed: int
    images: int | None = None  # behind each accuracy
    warnings: list[str] = field(default_factory=list)  # if the target only guesses, or never predicts some class

    @classmethod
    def read(cls, folder: Path) -> "TrainResult":
        record = read_record(folder / RESULT)
        return cls(folder, **{key: record[key] for key in cls.__dataclass_fields__ if key in record})


def weights_path(folder: Path, name: str) -> Path:
    return folder / "weights" / f"{name}.safetensors"


def finished_run(folder: Path) -> TrainResult:
    """A run's result. A search's folder stands for its winning trial."""
    if read_job(folder, "train", "search")["kind"] == "search" and (folder / RESULT).exists():
        folder = folder / "trials" / str(int(read_record(folder / RESULT)["best"]["number"]))
    if not (folder / RESULT).exists():
        if reason := divergence(folder):
            raise InputError(f"{folder}: has no result, because {reason}")
        raise InputError(f"{folder}: has not finished; run its command again to continue it")
    return TrainResult.read(folder)


class MetricsFile:
    """A line for each epoch. A resumed run first rewrites the file from its checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._path, self._started = folder / METRICS, False

    def write(self, history: list[Epoch]) -> None:
        new = history[-1:] if self._started else history
        text = "".join(json.dumps({"format": FORMAT, **asdict(epoch)}, ensure_ascii=False) + "\n" for epoch in new)
        if self._started:
            with storing(self._path), self._path.open("ab") as file:
                file.write(text.encode())
        else:
            write_file(self._path, text)
            self._started = True


def read_metrics(folder: Path) -> list[Epoch]:
    path, history = folder / METRICS, []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:  # a running job's last may be torn
        try:
            record = json.loads(line)
            check_format(record.pop("format", None), path)
            history.append(Epoch(**record))
        except (json.JSONDecodeError, UnicodeError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: line {len(history) + 1} is damaged; delete the file to do without it") from error
    return history
