"""The report on a training run."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from safetensors import safe_open

from ..figures import edge_words, percent
from ..graph import ENSEMBLE, Graph
from ..jobs import RESULT
from ..training.events import Epoch
from ..training.records import SAMPLES, TrainResult, read_metrics
from .canvas import PALETTE, shortened
from .drawing import accuracies, graph_figure, stored_graph
from .sections import Section, chart, legend


def run_sections(folder: Path) -> tuple[str, list[Section]]:
    graph, history = stored_graph(folder), read_metrics(folder)
    result = TrainResult.read(folder) if (folder / RESULT).exists() else None
    accuracy = accuracies(result) if result else history[-1].nodes if history else {}
    if result:
        headline = f"{result.target}: {percent(result.accuracy)} on the {result.split} split, "
        headline += f"at the last epoch ({result.epochs}), seed {result.seed}."
    else:
        headline = (
            f"Not finished: epoch {history[-1].epoch} of {history[-1].epochs}."
            if history
            else "Not finished: no epoch yet."
        )
    roles = {graph.target: "target"} | dict.fromkeys(graph.frozen, "frozen")
    models = {name: node.model or "" for name, node in graph.nodes.items()} | {ENSEMBLE: ""}
    rows = [(name, models[name], roles.get(name, ""), percent(value)) for name, value in accuracy.items()]
    sections = [
        Section("The graph", headings=("node", "model", "role", "accuracy"), rows=rows).showing(
            graph_figure(graph, accuracy)
        )
    ]
    if history and graph.trained:
        sections += [_curves(history), _edges(graph, history)]
    if result:
        sections += filter(None, [_attention(graph, folder / SAMPLES), _disagreement(result)])
    if stages := [stage for stage in sorted(folder.glob("stages/*")) if (stage / RESULT).exists()]:
        finished = [(stage.name, percent(TrainResult.read(stage).accuracy)) for stage in stages]
        sections.append(Section("Earlier stages", headings=("stage", "its target's accuracy"), rows=finished))
    return headline, sections


def _marker(history: list[Epoch]) -> str:
    return "o" if len(history) < 4 else ""


def _curves(history: list[Epoch]) -> Section:
    section = Section("Learning curves")
    for caption, series in (
        ("Held-out images", [e.nodes for e in history]),
        ("Training batches", [e.train_accuracy for e in history]),
    ):
        figure, axes = chart("epoch", "accuracy, %")
        for name in series[0]:
            axes.plot([e.epoch for e in history], [100 * values[name] for values in series], marker=_marker(history))
        legend(axes, list(series[0]))
        section.showing(figure, caption)
    return section


def _edges(graph: Graph, history: list[Epoch]) -> Section:
    section = Section(
        "Edges",
        "Each edge's loss, after its gate and weight, and its gate's mean value, by the node that it trains.",
        wide=True,
    )
    epochs = [epoch.epoch for epoch in history]
    for destination in dict.fromkeys(edge.destination for edge in graph.live_edges):
        into = [(k, edge) for k, edge in enumerate(graph.edges) if edge.live and edge.destination == destination]
        figure = Figure((10.5, 2.6))
        losses, gates = figure.subplots(1, 2)
        for place, (k, _) in enumerate(into):
            look = {"color": PALETTE[place % len(PALETTE)], "marker": _marker(history)}
            losses.plot(epochs, [epoch.losses[k] for epoch in history], **look)
            gates.plot(
                epochs, [epoch.gates[k] for epoch in history], dashes=(4, 1.5 * place), **look
            )  # equal gates overlap
        losses.set(xlabel="epoch", ylabel="loss")
        gates.set(xlabel="epoch", ylabel="gate", ylim=(-0.05, 1.05))
        names = [f"from {shortened(edge.source)}: {shortened(edge_words(edge.to_dict()), 50)}" for _, edge in into]
        gates.legend(losses.get_lines(), names, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
        section.showing(figure, f"Into {destination}")
    return section


def _attention(graph: Graph, path: Path) -> Section | None:
    with safe_open(path, "numpy") as file:
        images, labels = file.get_tensor("images"), json.loads(file.metadata()["ktg_fast"])["labels"]
        stored = set(file.keys())
        maps = {name: file.get_tensor(f"maps/{k}") for k, name in enumerate(graph.names) if f"maps/{k}" in stored}
    if not maps:
        return None
    pictures = images.transpose(0, 2, 3, 1)
    pictures = pictures[..., :3] if pictures.shape[3] >= 3 else pictures[..., :1].repeat(3, 3)
    figure = Figure((1.25 * len(images), 1.25 * (len(maps) + 1)))
    grid = figure.subplots(len(maps) + 1, len(images), squeeze=False, gridspec_kw={"wspace": 0.04, "hspace": 0.04})
    for row, name in enumerate(["image", *maps]):
        for column, axes in enumerate(grid[row]):
            axes.imshow(pictures[column], extent=(0, 1, 0, 1))
            if row:
                axes.imshow(
                    maps[name][column], extent=(0, 1, 0, 1), cmap="inferno", alpha=0.65, interpolation="bilinear"
                )
            else:
                axes.set_title(shortened(labels[column], 14), size=8)
            axes.set(xticks=[], yticks=[], frame_on=False)
        grid[row, 0].set_ylabel(shortened(name), rotation=0, ha="right", va="center")
    return Section("Attention maps", "Where each node looks, on held-out images. Each map has its own scale.").showing(
        figure
    )


def _disagreement(result: TrainResult) -> Section | None:
    if len(result.nodes) < 2:
        return None
    shares, names = 100 * np.array(result.disagreement), [shortened(name) for name in result.nodes]
    figure = Figure((1.2 + 0.6 * len(names),) * 2)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=2 * max(shares.max(), 1))
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    for (row, column), share in np.ndenumerate(shares):
        axes.text(column, row, f"{share:.1f}" * (row != column), ha="center", va="center", size=9)
    text = "The percentage of held-out images on which two nodes name different classes. An ensemble gains from it."
    return Section("Disagreement", text).showing(figure)
