"""A search's standings, as plain records. They are kept in the folder, so reading them needs no study."""

import itertools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..files import PathLike, read_record
from ..graph import Graph
from ..jobs import RESULT, read_job

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

STANDINGS = "standings.json"
Record = dict[str, Any]


@dataclass(frozen=True)
class SearchProgress:
    finished: int  # trials, of `trials`
    trials: int
    reruns_finished: int
    best: float | None  # the best completed trial's validation accuracy
    seconds_left: float | None


@dataclass(frozen=True)
class SearchResult:
    """Values are validation accuracies at a trial's last epoch. `best` is None until the search has finished."""

    folder: Path
    best: Record | None  # the winning trial's number, value and graph, and the mean of its reruns
    leaders: list[Record]  # the same for each leader, the best first
    trials: list[Record]  # number, state, value, epochs, accuracy at each rung, graph
    reruns: list[Record]  # trial, rerun, state, value
    agreement: list[Record]  # for each rung, how well its ranks agreed with later ones
    used_up: bool  # the space held fewer distinct graphs than the budget
    budget: int
    seconds_spent: float
    seconds_left: float | None

    @property
    def graph(self) -> Graph:
        return Graph.load(self.folder / "best.yaml")

    @property
    def progress(self) -> SearchProgress:
        return progress_of(vars(self))


def progress_of(record: Record) -> SearchProgress:
    finished, reruns = (sum(row["state"] != "RUNNING" for row in record[key]) for key in ("trials", "reruns"))
    total = len(record["trials"]) if record["used_up"] or record["best"] else record["budget"]
    best = max((leader["value"] for leader in record["leaders"]), default=None)
    return SearchProgress(finished, total, reruns, best, record["seconds_left"])


def status(folder: PathLike) -> SearchResult:
    """A search's standings, finished or not. While it runs they are a few seconds old."""
    path = Path(folder)
    read_job(path, "search")
    for name in (RESULT, STANDINGS):
        if (path / name).exists():
            record = read_record(path / name)
            return SearchResult(
                path, **{key: record[key] for key in SearchResult.__dataclass_fields__ if key != "folder"}
            )
    return SearchResult(path, None, [], [], [], [], False, 0, 0.0, None)


def leading(trials: "list[FrozenTrial]", count: int) -> "list[FrozenTrial]":
    complete = (trial for trial in trials if trial.state.name == "COMPLETE")
    return sorted(complete, key=lambda trial: (-(trial.value or 0), trial.number))[:count]


def standings(trials: "list[FrozenTrial]", reruns: "list[FrozenTrial]", leaders: int) -> Record:
    rows = [
        {
            "number": trial.number,
            "state": trial.state.name,
            "value": trial.value,
            "epochs": trial.last_step or 0,
            "rungs": {str(epoch): value for epoch, value in trial.intermediate_values.items()},
            "graph": trial.user_attrs["graph"],
            **trial.user_attrs.get("failure", {}),
        }
        for trial in trials
    ]
    rerun_rows = [
        {"trial": number, "rerun": k, "state": rerun.state.name, "value": rerun.value}
        for rerun in reruns
        for number, k in [rerun.user_attrs["rerun"]]
    ]
    return {
        "best": None,
        "split": "validation",
        "measured_at": "last epoch",
        "leaders": ranked([rows[trial.number] for trial in leading(trials, leaders)], rerun_rows),
        "reruns": rerun_rows,
        "agreement": [],
        "trials": rows,
    }


def ranked(leaders: list[Record], reruns: list[Record]) -> list[Record]:
    """Leaders were picked for their luck too, so once they have been rerun only the fresh seeds count."""
    rows = []
    for leader in leaders:
        own = [rerun for rerun in reruns if rerun["trial"] == leader["number"] and rerun["state"] != "RUNNING"]
        values = [rerun["value"] or 0.0 for rerun in own]  # a rerun that diverged counts as nothing
        row = {key: leader[key] for key in ("number", "value", "graph")}
        rows.append(row | {"reruns": values, "mean": statistics.fmean(values) if values else None})
    return sorted(rows, key=lambda row: (-(row["mean"] or 0), -row["value"], row["number"]))


def _spearman(pairs: list[tuple[float, float]]) -> float | None:
    from scipy.stats import spearmanr

    if len(pairs) < 3 or any(len(set(column)) < 2 for column in zip(*pairs, strict=True)):
        return None
    return round(float(spearmanr(pairs).statistic), 4)


def agreement(trials: list[Record], marks: list[int]) -> list[Record]:
    """Spearman's ρ of each rung with the next and with the last epoch, over the trials that reached both."""
    rows = []
    for rung, following in itertools.pairwise(marks):
        curves = [trial["rungs"] for trial in trials if str(rung) in trial["rungs"]]
        row: Record = {"epoch": rung, "trials": len(curves)}
        for name, later in (("next", following), ("last", marks[-1])):
            pairs = [(curve[str(rung)], curve[str(later)]) for curve in curves if str(later) in curve]
            row[name] = {"epoch": later, "trials": len(pairs), "spearman": _spearman(pairs)}
        rows.append(row)
    return rows
