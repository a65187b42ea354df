"""How figures and graphs are put into words, the same in the terminal and in reports."""

from collections.abc import Mapping
from typing import Any


def percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{100 * fraction:.2f}%"


def points(mean: float, interval: float, signed: bool = False) -> str:
    return f"{100 * mean:{'+' if signed else ''}.2f} ± {100 * interval:.2f}"


def verdict(mean: float, within_noise: bool) -> str:
    return "within noise" if within_noise else "better" if mean > 0 else "worse"


def divergence_note(runs: list[str]) -> str:
    return f"Diverged, and counted as guessing at random: {'; '.join(runs)}." if runs else ""


def edge_words(edge: Mapping[str, Any]) -> str:
    """An edge's gate, and whatever else about it is not the default."""
    words = [edge.get("gate", "through")]
    prob, attention = edge.get("prob", "closer"), edge.get("attention", "none")
    if (prob, attention) != ("closer", "none"):
        words += [f"{term} {way}" for term, way in (("prob", prob), ("attention", attention)) if way != "none"]
    words += [edge["loss"]] if edge.get("loss") else []
    return ", ".join(words + ([f"T={edge['temperature']:g}"] if edge.get("temperature", 1) != 1 else []))


def graph_words(graph: Mapping[str, Any]) -> str:
    nodes = ", ".join(f"{name}: {node.get('model')}" for name, node in graph["nodes"].items())
    return "\n".join([nodes, *(f"{edge['from']} → {edge['to']}: {edge_words(edge)}" for edge in graph["edges"])])
