"""Pictures of a graph: nodes on a ring, gates by colour, closer and apart by line style."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Patch

from ..errors import InputError
from ..figures import edge_words, percent
from ..files import PathLike, write_file
from ..graph import ENSEMBLE, LABEL, Edge, Graph
from ..graph.lookup import GraphLike, graph_from, is_preset
from ..jobs import JOB, RESULT, read_job
from ..training.records import TrainResult, finished_run
from .canvas import rendered, shortened, styled

GATE_COLOURS = {"through": "#0072B2", "linear": "#009E73", "correct": "#D55E00", "falling": "#CC79A7"}
_OWN_GATE = "#555555"
_FILLS = {"target": "#FFE08A", "frozen": "#D9DEE3", "trained": "#FFFFFF"}
_LINES: dict[str, Any] = {"closer": ("-", "solid"), "apart": ("--", "dashed"), "closer and apart": (":", "dotted")}
_RADIUS = 0.58  # of a node, in inches
_HEAD = 0.11  # an arrowhead's length, in inches
_MOST_NOTES = 200  # more would hide each other
Accuracy = Mapping[str, float]


def _role(graph: Graph, name: str) -> str:
    return "target" if name == graph.target else "frozen" if name in graph.frozen else "trained"


def _direction(edge: Edge) -> str:
    ways = {edge.prob, edge.attention} - {"none"}
    return ways.pop() if len(ways) == 1 else "closer and apart"


def _note(edge: Edge) -> str:
    terms = {(True, True): "P+A", (False, True): "A"}.get((edge.prob != "none", edge.attention != "none"), "")
    return " ".join(
        filter(None, [shortened(edge.loss or "", 12), terms, f"T{edge.temperature:g}" * (edge.temperature != 1)])
    )


def _shown(graph: Graph) -> list[str]:
    used = graph.target == ENSEMBLE or any(ENSEMBLE in (edge.source, edge.destination) for edge in graph.live_edges)
    return sorted([*graph.names, *([ENSEMBLE] if used else [])], key=lambda name: name != graph.target)


def _caption(graph: Graph, name: str, accuracy: Accuracy) -> list[str]:
    model = f"mean of {len(graph.members)}" if name == ENSEMBLE else graph.nodes[name].model
    return [name, *([model] if model else []), *([percent(accuracy[name])] if name in accuracy else [])]


def graph_figure(graph: Graph, accuracy: Accuracy) -> Figure:
    names = _shown(graph)
    count = len(names)
    ring = 0 if count == 1 else max(1.45, 0.47 * count)
    angles = {name: math.pi + 2 * math.pi * k / count for k, name in enumerate(names)}
    centres = {name: (ring * math.cos(angle), -ring * math.sin(angle)) for name, angle in angles.items()}
    width, height = ring + _RADIUS + 1.1, (ring + 0.9 if count > 2 else 0.25) + _RADIUS
    figure = Figure((2 * width, 2 * height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-width, width), ylim=(-height, height), aspect="equal")
    axes.axis("off")

    for name in names:
        role = _role(graph, name)
        circle = Circle(centres[name], _RADIUS, facecolor=_FILLS[role], edgecolor="#222222", zorder=3)
        circle.set_linewidth(2.4 if role == "target" else 1.0)
        axes.add_patch(circle)
        lines = _caption(graph, name, accuracy)
        for k, line in enumerate(lines):
            x, y = centres[name][0], centres[name][1] + 0.2 * ((len(lines) - 1) / 2 - k)
            text = shortened(line.removeprefix("timm/"), 17)
            size = min(10, 125 / len(text))
            axes.text(x, y, text, ha="center", va="center", size=size, weight="normal" if k else "bold", zorder=4)
    for member in graph.members if ENSEMBLE in names else ():
        axes.plot(*zip(centres[member], centres[ENSEMBLE], strict=True), color="#E4E4E4", linewidth=5, zorder=0)
    _draw_edges(axes, graph.live_edges, centres, angles)
    _draw_legend(axes, graph, names)
    return figure


def _curve(start: complex, end: complex, bend: float, clear: float) -> np.ndarray:
    """Points of an arc, as complex numbers, from `clear` beyond `start` to the rim of the node at `end`."""
    t = np.linspace(0, 1, 1000)
    points = start + (end - start) * (t - 2j * bend * t * (1 - t))
    return points[(abs(points - start) >= clear) & (abs(points - end) >= _RADIUS + 0.03)]


def _draw_edges(
    axes: Axes, edges: Sequence[Edge], centres: Mapping[str, tuple[float, float]], angles: Mapping[str, float]
) -> None:
    """As two collections, because Matplotlib takes milliseconds to clip each arrow of its own."""
    lines, heads, colours = [], [], [GATE_COLOURS.get(edge.gate, _OWN_GATE) for edge in edges]
    noting = sum(bool(_note(edge)) for edge in edges) <= _MOST_NOTES
    for edge, colour in zip(edges, colours, strict=True):
        end = complex(*centres[edge.destination])
        if edge.source == LABEL:
            start = end + (_RADIUS + 0.72) * np.exp(-1j * angles[edge.destination])
            box = {"boxstyle": "round", "fc": "white", "ec": "#999999"}
            axes.text(start.real, start.imag, LABEL, ha="center", va="center", size=9, bbox=box)
            points = _curve(start, end, 0, 0)
        else:
            points = _curve(complex(*centres[edge.source]), end, 0.3 if edge.loss else 0.11, _RADIUS)
        tip, shaft = points[-1], points[abs(points - points[-1]) >= _HEAD]
        back = (shaft[-1] - tip) * _HEAD / abs(shaft[-1] - tip)
        lines.append(shaft[np.linspace(0, len(shaft) - 1, 16, dtype=int)])
        heads.append(tip + back * np.array([0, 1 + 0.5j, 1 - 0.5j]))
        if noting and (note := _note(edge)):
            at = points[len(points) // 3]  # off centre, where chords cross least
            backing = {"fc": "white", "ec": "none", "pad": 1}
            axes.text(at.real, at.imag, note, ha="center", va="center", size=8, color=colour, bbox=backing)
    line_points, head_points = ([np.column_stack([z.real, z.imag]) for z in shapes] for shapes in (lines, heads))
    styles = [_LINES[_direction(edge)][0] for edge in edges] or "-"
    axes.add_collection(LineCollection(line_points, colors=colours, linewidths=1.7, linestyles=styles), autolim=False)
    axes.add_collection(PolyCollection(head_points, color=colours), autolim=False)


def _draw_legend(axes: Axes, graph: Graph, names: list[str]) -> None:
    edges, roles = graph.live_edges, {_role(graph, name) for name in names}
    keys: dict[str, Artist] = {
        role: Patch(fc=_FILLS[role], ec="#222222") for role in ("target", "frozen") if role in roles
    }
    for gate in dict.fromkeys(edge.gate for edge in edges):
        keys[f"{shortened(gate)} gate"] = Line2D([], [], color=GATE_COLOURS.get(gate, _OWN_GATE), linewidth=2.5)
    if (directions := {_direction(edge) for edge in edges}) - {"closer"}:
        keys |= {
            way: Line2D([], [], color="#222222", linestyle=line[0]) for way, line in _LINES.items() if way in directions
        }
    if ENSEMBLE in names:
        keys["member"] = Line2D([], [], color="#E4E4E4", linewidth=5)
    notes = ["P: probabilities", "A: attention"] * bool(graph.attending)
    notes += ["T: temperature"] * any(edge.temperature != 1 for edge in edges)
    keys |= {note: Line2D([], [], linewidth=0) for note in notes}
    axes.legend(list(keys.values()), list(keys), loc="upper center", bbox_to_anchor=(0.5, 0.02), ncols=4, fontsize=9)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n") + '"'


def graph_dot(graph: Graph, accuracy: Accuracy) -> str:
    lines = ["digraph ktg {", "  node [style=filled];", '  label_ [label="label", shape=box, fillcolor=white];']
    ids = {name: f"n{k}" for k, name in enumerate(_shown(graph))}
    for name, key in ids.items():
        caption, role = "\n".join(_caption(graph, name, accuracy)), _role(graph, name)
        lines.append(
            f'  {key} [label={_quoted(caption)}, fillcolor="{_FILLS[role]}", penwidth={1 + (role == "target")}];'
        )
    for member in graph.members if ENSEMBLE in ids else ():
        lines.append(f'  {ids[member]} -> {ids[ENSEMBLE]} [color="#CCCCCC", arrowhead=none];')
    for edge in graph.live_edges:
        words = _quoted(edge_words(edge.to_dict()))
        look = f'color="{GATE_COLOURS.get(edge.gate, _OWN_GATE)}", style={_LINES[_direction(edge)][1]}'
        lines.append(f"  {ids.get(edge.source, 'label_')} -> {ids[edge.destination]} [label={words}, {look}];")
    return "\n".join([*lines, "}", ""])


def accuracies(result: TrainResult) -> dict[str, float]:
    ensemble = {ENSEMBLE: result.ensemble["accuracy"]} if result.ensemble else {}
    return {name: node["accuracy"] for name, node in result.nodes.items()} | ensemble


def stored_graph(folder: Path) -> Graph:
    return Graph.from_dict(read_job(folder, "train")["graph"], place=folder / JOB, to_show=True)


def draw(graph: GraphLike, out: PathLike = "graph.svg") -> Path:
    """Write .svg, .png or .dot. For a finished run's or search's folder, each node shows its accuracy."""
    path, accuracy = Path(out), dict[str, float]()
    if (kind := path.suffix.lower().lstrip(".")) not in ("svg", "png", "dot"):
        raise InputError(f"{path}: end the name in .svg, .png or .dot")
    if isinstance(graph, str | os.PathLike) and not is_preset(graph) and Path(graph, RESULT).exists():
        result = finished_run(Path(graph))
        graph, accuracy = stored_graph(result.folder), accuracies(result)
    chosen = graph_from(graph)
    with styled():
        write_file(
            path, graph_dot(chosen, accuracy) if kind == "dot" else rendered(graph_figure(chosen, accuracy), kind)
        )
    return path
