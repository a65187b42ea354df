"""The closing tables."""

from typing import TYPE_CHECKING

from ..figures import failed_trials, failure_note, graph_words, marked, percent, points, verdict
from .console import say, table

if TYPE_CHECKING:
    from ..searching.standings import SearchResult
    from ..training.gains import Comparison
    from ..training.records import TrainResult

_MOST_EDGES_SHOWN = 16


def show_run(result: "TrainResult") -> None:
    def role(name: str, frozen: bool) -> str:
        return "target" if name == result.target else "frozen" if frozen else ""

    rows = [
        (name, node["model"], role(name, node["frozen"]), percent(node["accuracy"]))
        for name, node in result.nodes.items()
    ]
    if result.ensemble:
        rows.append(("ensemble", "", role("ensemble", False), percent(result.ensemble["accuracy"])))
    table(
        f"Accuracy on the {result.split} split at epoch {result.epochs}, seed {result.seed}",
        ("node", "model", "", "accuracy"),
        rows,
    )
    for warning in result.warnings:
        say(f"warning: {warning}", "yellow")


def show_search(result: "SearchResult") -> None:
    rows = []
    for leader in result.leaders:
        edges = len(leader["graph"]["edges"])
        words = graph_words(leader["graph"])
        words = words if edges <= _MOST_EDGES_SHOWN else f"{words.splitlines()[0]}\n{edges} edges"
        reruns = "\n".join(map(percent, leader["reruns"]))
        rows.append((leader["number"], percent(leader["value"]), reruns, percent(leader["mean"]), words + "\n"))
    if rows:
        table(
            "Leaders, by last-epoch validation accuracy",
            ("trial", "in trial", "reruns", "rerun mean", "graph"),
            rows,
        )
    states = [trial["state"] for trial in result.trials]
    say(
        ", ".join(f"{states.count(state)} {state.lower()}" for state in dict.fromkeys(states)) or "no trial has started"
    )
    for line in failed_trials(result.trials):
        say(line, "yellow")
    for warning in (result.best or {}).get("warnings", ()):
        say(f"warning: in the winning trial, {warning}", "yellow")
    if result.used_up:
        say(f"The space holds only {len(states)} distinct, useful graphs.")
    if result.agreement and (late := result.agreement[0]["last"])["spearman"] is not None:
        first = result.agreement[0]["epoch"]
        say(
            f"Ranks at epoch {first} and {late['epoch']}: Spearman {late['spearman']:.2f} over {late['trials']} trials."
        )


def show_comparison(result: "Comparison") -> None:
    seeds = f"{len(result.seeds)} seeds ({result.seeds[0]} to {result.seeds[-1]})"
    rows = [(marked(name, result.failed), points(e.mean, e.interval)) for name, e in result.accuracy.items()]
    table(f"Last-epoch {result.split} accuracy over {seeds}", ("graph", "mean ± 95% interval, %"), rows)
    if result.failed:
        say(failure_note(result.diverged, result.failed), "yellow")
    gains = [
        (name, other, points(gain.mean, gain.interval, signed=True), verdict(gain.mean, gain.within_noise))
        for name, others in result.gains.items()
        for other, gain in others.items()
    ]
    if gains:
        table("Gains, paired by seed", ("graph", "over", "points", ""), gains)
