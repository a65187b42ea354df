"""The report on a training run."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from ..figures import edge_words, percent
from ..graph import ENSEMBLE, Graph
from ..jobs import RESULT, divergence
from ..training.events import Epoch
from ..training.records import SAMPLES, TrainResult, read_metrics
from .canvas import PALETTE, shortened
from .drawing import accuracies, graph_figure, stored_graph
from .sections import Section, chart, legend

_MOST_CHARTS = 8  # of edges
_MOST_LABELLED = 16  # lines in a chart, or rows of a matrix
_TILE = 96  # pixels


def run_sections(folder: Path) -> tuple[str, list[Section]]:
    graph, history = stored_graph(folder), read_metrics(folder)
    result = TrainResult.read(folder) if (folder / RESULT).exists() else None
    accuracy = accuracies(result) if result else history[-1].nodes if history else {}
    if result:
        headline = f"{result.target}: {percent(result.accuracy)} on the {result.split} split, "
        headline += f"at the last epoch ({result.epochs}), seed {result.seed}."
        headline += "".join(f" Warning: {warning}." for warning in result.warnings)
    elif reason := divergence(folder):
        headline = f"Failed: {reason}."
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
        if len(series[0]) <= _MOST_LABELLED:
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
    destinations = list(dict.fromkeys(edge.destination for edge in graph.live_edges))
    if len(destinations) > _MOST_CHARTS or len(graph.nodes) > _MOST_LABELLED:
        section.showing(_every_edge(graph, history[-1]), f"Every edge at epoch {history[-1].epoch}")
        destinations = sorted(destinations, key=lambda name: name != graph.target)[:_MOST_CHARTS]
    for destination in destinations:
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
        if len(names) <= _MOST_LABELLED:
            gates.legend(losses.get_lines(), names, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
        section.showing(figure, f"Into {destination}")
    return section


def _every_edge(graph: Graph, epoch: Epoch) -> Figure:
    sources, destinations = (
        {name: k for k, name in enumerate(dict.fromkeys(getattr(edge, end) for edge in graph.live_edges))}
        for end in ("source", "destination")
    )
    figure = Figure((4 + 0.24 * len(sources), 1.5 + 0.11 * len(destinations)), layout="constrained")
    for axes, title, values in zip(figure.subplots(1, 2), ("loss", "gate"), (epoch.losses, epoch.gates), strict=True):
        cells = np.full((len(destinations), len(sources)), np.nan)
        for edge, value in zip(graph.edges, values, strict=True):
            if edge.live:  # a custom loss and a built-in one may join the same two nodes
                cell = destinations[edge.destination], sources[edge.source]
                cells[cell] = value if title == "gate" else np.nansum([cells[cell], value])
        figure.colorbar(axes.imshow(cells, aspect="auto"), label=title)
        axes.set(xlabel="from", ylabel="into")
        axes.set_xticks(range(len(sources)), map(shortened, sources), rotation=90, size=6)
        axes.set_yticks(range(len(destinations)), map(shortened, destinations), size=6)
    return figure


def _attention(graph: Graph, path: Path) -> Section | None:
    from ..models.weights import DamagedFile, read_tensors

    try:
        stored, metadata = read_tensors(path)
    except DamagedFile as error:
        return Section("Attention maps", f"{str(error).replace(str(path), path.name)}.")
    maps = {name: stored[f"maps/{k}"].numpy() for k, name in enumerate(graph.names) if f"maps/{k}" in stored}
    if not maps:
        return None
    pictures = stored["images"].numpy().transpose(0, 2, 3, 1)
    pictures = pictures[..., :3] if pictures.shape[3] >= 3 else pictures[..., :1].repeat(3, 3)
    tiles = [np.asarray(Image.fromarray(p).resize((_TILE, _TILE), Image.Resampling.BOX)) / 255 for p in pictures]

    def heat(values: np.ndarray) -> np.ndarray:
        scaled = (values - values.min()) / (np.ptp(values) or 1)
        return colormaps["inferno"](
            np.asarray(Image.fromarray(scaled).resize((_TILE, _TILE), Image.Resampling.BILINEAR))
        )[..., :3]

    rows = [
        tiles,
        *([0.35 * tile + 0.65 * heat(m) for tile, m in zip(tiles, own, strict=True)] for own in maps.values()),
    ]
    # One picture, because a grid of axes is slow to draw.
    framed = np.pad(np.array(rows), [(0, 0), (0, 0), (2, 2), (2, 2), (0, 0)], constant_values=1)
    figure = Figure((1.25 * len(tiles), 1.25 * len(rows)))
    axes = figure.subplots()
    mosaic = (255 * np.hstack(list(np.hstack(list(framed))))).astype(np.uint8)
    axes.imshow(mosaic, extent=(-0.5, len(tiles) - 0.5, len(rows) - 0.5, -0.5), interpolation="none")
    axes.set_xticks(range(len(tiles)), [shortened(label, 14) for label in metadata["labels"]], size=8)
    axes.set_yticks(range(len(rows)), map(shortened, ["image", *maps]))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    text = "Where each node looks, on held-out images. Each map has its own scale."
    return Section("Attention maps", text).showing(figure)


def _disagreement(result: TrainResult) -> Section | None:
    if len(result.nodes) < 2:
        return None
    shares, names = 100 * np.array(result.disagreement), [shortened(name) for name in result.nodes]
    labelled = len(names) <= _MOST_LABELLED
    figure = Figure((1.2 + (0.6 if labelled else 0.2) * len(names),) * 2)
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=(1 + labelled) * max(shares.max(), 1))
    axes.set_xticks(range(len(names)), names, rotation=30 if labelled else 90, ha="right" if labelled else "center")
    axes.set_yticks(range(len(names)), names)
    if labelled:
        for (row, column), share in np.ndenumerate(shares):
            axes.text(column, row, f"{share:.1f}" * (row != column), ha="center", va="center", size=9)
    else:
        figure.colorbar(image, shrink=0.5)
    text = "The percentage of held-out images on which two nodes name different classes. An ensemble gains from it."
    return Section("Disagreement", text).showing(figure)
