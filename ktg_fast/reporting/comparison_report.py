"""The report on a comparison."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from ..figures import failure_note, marked, percent, points, verdict
from ..graph import Graph
from ..jobs import read_job
from ..training.gains import Comparison, Estimate
from .canvas import PALETTE, shortened
from .drawing import graph_figure
from .sections import Section, chart


def _intervals(estimates: Mapping[str, Estimate], label: str, zero: bool) -> Figure:
    figure, axes = chart(label, "", (6, 0.9 + 0.45 * len(estimates)))
    for row, estimate in enumerate(estimates.values()):
        axes.errorbar(100 * estimate.mean, row, xerr=100 * estimate.interval, fmt="o", color=PALETTE[0], capsize=4)
        axes.scatter(
            [100 * value for value in estimate.values], [row + 0.22] * len(estimate.values), s=9, color="#888888"
        )
    axes.set_yticks(range(len(estimates)), [shortened(name, 44) for name in estimates])
    axes.set_ylim(len(estimates) - 0.4, -0.5)
    if zero:
        axes.axvline(0, color="#222222", linewidth=1)
    return figure


def comparison_sections(folder: Path) -> tuple[str, list[Section]]:
    result, graphs = Comparison.read(folder), Section("The graphs")
    for name, document in read_job(folder)["graphs"].items():
        graph = Graph.from_dict(document, to_show=True)
        accuracy_shown = {graph.target: result.accuracy[name].mean} if result and name not in result.failed else {}
        graphs.showing(graph_figure(graph, accuracy_shown), name)
    if result is None:
        return "Not finished: an interval needs two seeds of every graph.", [graphs]
    gains = {f"{name} over {other}": gain for name, others in result.gains.items() for other, gain in others.items()}
    sections = []
    if gains:
        rows = [
            (name, points(g.mean, g.interval, signed=True), verdict(g.mean, g.within_noise))
            for name, g in gains.items()
        ]
        text = (
            "Runs are paired by seed. A gain whose interval includes zero is within noise. Grey dots are single seeds."
        )
        sections.append(
            Section("Gains", text, [], ("", "points", ""), rows).showing(_intervals(gains, "gain, points", True))
        )
    elif result.failed and result.gains:
        sections.append(Section("Gains", "None is stated, because every pair holds a graph that failed."))
    estimates = {marked(name, result.failed): estimate for name, estimate in result.accuracy.items()}
    rows = [(name, points(e.mean, e.interval), ", ".join(map(percent, e.values))) for name, e in estimates.items()]
    accuracy = Section("Accuracy", headings=("graph", "mean ± interval, %", "each seed"), rows=rows)
    sections += [accuracy.showing(_intervals(estimates, "accuracy, %", False)), graphs]
    note = failure_note(result.diverged, result.failed)
    return f"Last-epoch {result.split} accuracy over {len(result.seeds)} seeds, with 95% intervals. {note}", sections
