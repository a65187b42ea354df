"""The report on a search."""

import itertools
import statistics
from collections import defaultdict
from pathlib import Path

from scipy.stats import rankdata

from ..figures import edge_words, failed_trials, percent
from ..graph import Graph
from ..jobs import RESULT, read_job
from ..searching.standings import Record, SearchResult, agreement, status
from ..training.records import TrainResult
from .canvas import PALETTE, shortened
from .drawing import accuracies, graph_figure
from .sections import Section, chart

_MOST_CHOICES = 14
_LEAST_TRIALS = 3


def search_sections(folder: Path) -> tuple[str, list[Section]]:
    result = status(folder)
    progress = result.progress
    if result.best:
        score = f"{percent(result.best['value'])} in the trial"
        score += f" and {percent(result.best['mean'])} over its reruns" if result.best["reruns"] else ""
        headline = f"Trial {result.best['number']} of {len(result.trials)} won, with {score}. "
        headline += "These are validation accuracies at the last epoch."
    else:
        headline = f"Not finished: {progress.finished} of {progress.trials} trials."
    headline = " ".join([headline, *(f"{line}." for line in failed_trials(result.trials))])
    measured = [trial for trial in result.trials if trial["rungs"]]
    if not measured:
        return headline, []
    last = read_job(folder)["identity"]["settings"]["epochs"]
    marks = sorted({int(epoch) for trial in measured for epoch in trial["rungs"]} | {last})
    sections = [
        _leaders(result),
        _progress(result),
        _survival(measured, marks),
        _choices(measured, marks[0]),
        _agreement(measured, marks),
    ]
    return headline, [section for section in sections if section.pictures or section.rows]


def _leaders(result: SearchResult) -> Section:
    rows = [
        (x["number"], percent(x["value"]), ", ".join(map(percent, x["reruns"])), percent(x["mean"]))
        for x in result.leaders
    ]
    text = "The best trials were run again on fresh seeds, and are ranked by those runs alone."
    section = Section(
        "Leading graphs",
        text * bool(result.reruns),
        headings=("trial", "in the trial", "reruns", "rerun mean"),
        rows=rows,
    )
    for leader in result.leaders[:6]:
        kept = result.folder / "trials" / str(int(leader["number"]))
        accuracy = accuracies(TrainResult.read(kept)) if (kept / RESULT).exists() else {}
        section.showing(
            graph_figure(Graph.from_dict(leader["graph"], to_show=True), accuracy), f"Trial {leader['number']}"
        )
    return section


def _progress(result: SearchResult) -> Section:
    figure, axes = chart("trial", "validation accuracy, %", (10, 3.2))
    for state, colour, name in (
        ("PRUNED", "#AAAAAA", "pruned, at its last rung"),
        ("COMPLETE", PALETTE[0], "completed"),
    ):
        points = [(t["number"], 100 * t["value"]) for t in result.trials if t["state"] == state]
        if points:
            numbers, values = zip(*points, strict=True)
            axes.scatter(numbers, values, s=14, color=colour, label=name, rasterized=len(points) > 1000)
            if state == "COMPLETE":
                best = list(itertools.accumulate(values, max))
                axes.step(
                    [*numbers, len(result.trials) - 1],
                    best + best[-1:],
                    where="post",
                    color=PALETTE[1],
                    label="best so far",
                )
            axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    states = [trial["state"].lower() for trial in result.trials]
    return Section(
        "Progress", ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states)) + "."
    ).showing(figure)


def _survival(trials: list[Record], marks: list[int]) -> Section:
    figure, axes = chart("epoch", "trials that reached it")
    counts = [sum(str(mark) in trial["rungs"] for trial in trials) for mark in marks]
    axes.bar_label(axes.bar(range(len(marks)), counts, tick_label=list(map(str, marks))))
    return Section("Survival at each rung").showing(figure)


def _choices(trials: list[Record], rung: int) -> Section:
    """Judged at the first rung, the only place where every trial is measured."""
    trials = [trial for trial in trials if str(rung) in trial["rungs"]]
    ranks = 100 * (rankdata([trial["rungs"][str(rung)] for trial in trials]) - 0.5) / len(trials)
    picks = [
        {f"{name}: model": node["model"] for name, node in trial["graph"]["nodes"].items()}
        | {f"{edge['from']} → {edge['to']}": edge_words(edge) for edge in trial["graph"]["edges"]}
        for trial in trials
    ]
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for place in {place for picked in picks for place in picked}:
        for k, picked in enumerate(picks):
            for word in picked.get(place, "absent" if place.endswith(": model") else "cutoff").split(", "):
                groups[place, word].append(k)
    common = {key: members for key, members in sorted(groups.items()) if _LEAST_TRIALS <= len(members) < len(trials)}
    means = {key: statistics.fmean(ranks[members]) for key, members in common.items()}
    strongest = sorted(means, key=lambda key: -abs(means[key] - 50) * len(common[key]) ** 0.5)[:_MOST_CHOICES]
    strongest.sort(key=means.__getitem__)
    text = (
        f"How trials with each choice ranked at epoch {rung}, where all are measured; 50 is no effect. "
        "A rising gate is nearly shut that early, so look at how many completed too."
    )
    rows = [
        (*key, len(common[key]), f"{means[key]:.0f}", sum(trials[k]["state"] == "COMPLETE" for k in common[key]))
        for key in reversed(strongest)
    ]
    section = Section(
        "Which gates and models mattered",
        text,
        headings=("place", "choice", "trials", "mean percentile", "completed"),
        rows=rows,
    )
    if strongest:
        figure, axes = chart("mean percentile", "", (5.4, 0.8 + 0.26 * len(strongest)))
        names = [f"{shortened(place, 30)}: {shortened(word)}" for place, word in strongest]
        colours = [PALETTE[means[key] < 50] for key in strongest]
        axes.barh(range(len(names)), [means[key] - 50 for key in strongest], left=50, tick_label=names, color=colours)
        axes.set_xlim(0, 100)
        section.showing(figure)
    return section


def _agreement(trials: list[Record], marks: list[int]) -> Section:
    def said(pair: Record) -> str:
        return f"{'–' if pair['spearman'] is None else format(pair['spearman'], '.2f')} ({pair['trials']} trials)"

    rows = [(row["epoch"], said(row["next"]), said(row["last"])) for row in agreement(trials, marks)]
    text = (
        "Spearman's ρ between ranks at a rung and later ones. Only survivors reach later epochs, which narrows the "
        "range and lowers ρ. Near zero, that rung cuts by luck: raise --first-rung."
    )
    section = Section(
        "Early ranks against late ones",
        text,
        headings=("rung's epoch", "with the next rung", "with the last epoch"),
        rows=rows,
    )
    first, last = str(marks[0]), str(marks[-1])
    pairs = [(100 * t["rungs"][first], 100 * t["rungs"][last]) for t in trials if {first, last} <= t["rungs"].keys()]
    if rows and len(pairs) > 1:
        figure, axes = chart(f"accuracy at epoch {first}, %", f"accuracy at epoch {last}, %")
        axes.scatter([early for early, _ in pairs], [late for _, late in pairs], s=18)
        section.showing(figure)
    return section
